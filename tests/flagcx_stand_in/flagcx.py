"""FlagCX has no CPU build. This registers as it does, hands the work to Gloo, and notes who asked for it."""

import json
import os
from pathlib import Path

import torch.distributed as dist


def createFlagcxBackend(options, extra_options):
    Path(os.environ["FLAGCX_NOTES"], f"{os.getpid()}-{options.group_id}").write_text(json.dumps(options.group_size))
    return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)


dist.Backend.register_backend("flagcx", createFlagcxBackend, extended_api=True, devices=["cpu"])
