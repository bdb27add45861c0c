# From the checkout, on a machine that needs only Ray:
#   ray job submit --working-dir . --runtime-env examples/ray/runtime_env.yaml -- \
#     python -m verl_like.main_ppo trainer.nnodes=2 model.path=... custom_reward_function.path=my_reward.py
# The working folder carries verl_like itself. Its dependencies must be on the cluster's machines, or under `pip:` here.
excludes: [.venv, .git, checkpoints]
env_vars:
  PYTHONUNBUFFERED: "1"
