"""The learner on megatron-core. Nothing else imports that library."""
