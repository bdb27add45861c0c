# @package _global_
# One-step off-policy: the next step's responses are generated while this step trains.
async_training:
  staleness_threshold: 1
  trigger_parameter_sync_step: 1
  require_batches: null
  max_lag: 1
  partial_rollout: false
