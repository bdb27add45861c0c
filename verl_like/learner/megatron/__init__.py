"""The learner on megatron-core. Nothing else imports that library."""

import warnings

# Every worker would print these, about norms and optimizers that we replace, and about Megatron's own code.
warnings.filterwarnings(
    "ignore", ".*Apex (is|are) not installed|full scope is deprecated|`torch.distributed.*_tensor` is dep"
)
