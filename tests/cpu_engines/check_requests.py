"""Runs in an engine's environment. Reads our options and requests for GPUs, and parses them as the engine would."""

import argparse
import base64
import inspect
import json
import os
import sys
from urllib.parse import parse_qs, urlsplit

import msgspec
import torch.multiprocessing.reductions


def check_vllm(arguments, calls, generate):
    from fastapi import FastAPI
    from vllm import SamplingParams
    from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferInitInfo, IPCWeightTransferUpdateInfo
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.entrypoints.rl.factories import register_rl_api_routers
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
    from vllm.entrypoints.serve import register_vllm_dev_api_routers
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    options = make_arg_parser(FlexibleArgumentParser()).parse_args(arguments)
    assert options.enable_sleep_mode and options.weight_transfer_config.backend == "ipc"
    assert (options.gpu_memory_utilization, options.tensor_parallel_size) == (0.6, 2)
    # It would ignore a key that it does not know.
    assert generate.keys() <= GenerateRequest.model_fields.keys()
    assert generate["sampling_params"].keys() <= set(SamplingParams.__struct_fields__)

    register_vllm_dev_api_routers(app := FastAPI())
    register_rl_api_routers(app)
    paths = app.openapi()["paths"]
    assert all("post" in paths[urlsplit(path).path] for path, _ in calls)
    assert [parse_qs(urlsplit(path).query) for path, _ in calls if "?" in path] == [
        {"level": ["2"]},
        {"tags": ["weights"]},
        {"tags": ["kv_cache"]},
    ]
    bodies = dict(calls)
    assert not IPCWeightTransferInitInfo(**bodies["/init_weight_transfer_engine"]["init_info"]).packed
    update = IPCWeightTransferUpdateInfo(**bodies["/update_weights"]["update_info"])
    assert (update.names, update.shapes, getattr(torch, update.dtype_names[0])) == (["w"], [[3, 4]], torch.bfloat16)
    assert {gpu: handle[6] for gpu, handle in update.ipc_handles[0].items()} == {"GPU-0": 0, "GPU-1": 1}


def check_sglang(arguments, calls, generate):
    from sglang.srt.constants import GPU_MEMORY_ALL_TYPES
    from sglang.srt.managers import io_struct
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils import MultiprocessingSerializer

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    options = parser.parse_args(arguments)
    assert options.enable_memory_saver and options.enable_weights_cpu_backup
    assert (options.mem_fraction_static, options.tp_size) == (0.79, 2)
    assert generate.keys() <= inspect.signature(io_struct.GenerateReqInput).parameters.keys()

    for path, body in calls:
        kind = getattr(io_struct, path.title().replace("_", "").strip("/") + "ReqInput")
        assert body.keys() <= {field.name for field in msgspec.structs.fields(kind)}
        assert set(body.get("tags", ())) <= set(GPU_MEMORY_ALL_TYPES)
    # Its unpickler must allow all that a handle is made of.
    torch.multiprocessing.reductions.rebuild_cuda_tensor = lambda *handle: handle[6]
    payloads = dict(calls)["/update_weights_from_tensor"]["serialized_named_tensors"]
    ranks = [MultiprocessingSerializer.deserialize(base64.b64decode(payload)) for payload in payloads]
    assert ranks == [[("w", 0)], [("w", 1)]]


if __name__ == "__main__":
    requests = json.load(sys.stdin)
    os.environ.update(requests.pop("environment"), SGLANG_USE_CPU_ENGINE="1")
    {"vllm": check_vllm, "sglang": check_sglang}[sys.argv[1]](**requests)
