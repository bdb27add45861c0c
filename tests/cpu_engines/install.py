"""Installs an engine's official wheel, without its GPU libraries, in an environment of its own.

    python tests/cpu_engines/install.py vllm .engines/vllm

The folders beside this file stand in for the engine's compiled kernels. Everything else is the engine's own code.
"""

import importlib.metadata
import shutil
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).parent
# The stand-ins touch private names, so these are exact.
VERSIONS = {"vllm": "0.36.0", "sglang": "1.0.1"}
GPU_ONLY = {
    "vllm": "torch pynv flashinfer tilelang nvidia nvtx fastsafe instanttensor quack tokenspeed humming apache-tvm",
    "sglang": "torch cuda flashinfer humming nvidia nvshmem quack sgl-deep sgl-fa3 sgl-flash sglang-kernel tilelang "
    "modelscope py-spy timm outlines tml-renderers",
}


def install(engine, folder):
    venv.create(folder, with_pip=True, clear=True)
    pip = [folder / "bin" / "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--no-deps", f"{engine}=={VERSIONS[engine]}", "torchvision==0.28.0"], check=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    (wheel,) = importlib.metadata.distributions(name=engine, path=[str(packages)])
    skipped = tuple(GPU_ONLY[engine].split())
    needed = [line for line in wheel.requires if "extra ==" not in line and not line.lower().startswith(skipped)]
    triton = ["triton"] if engine == "sglang" else []
    subprocess.run([*pip, "--no-warn-conflicts", "torch==2.13.0", *triton, *needed], check=True)
    shutil.copytree(HERE / engine, packages, dirs_exist_ok=True)
    # Under another name, since a test's PYTHONPATH may have a `sitecustomize` of its own.
    shutil.copy(HERE / "torchvision/sitecustomize.py", packages / "torchvision_ops.py")
    # Compiled log-prob code can come from a cache made for another CPU, and then be wrong without an error.
    settings = {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    # Only the modules in use get compiled, the first time. Without that, each start takes twice as long.
    startup = f"import os, sys; sys.dont_write_bytecode = False; os.environ.update({settings}); import torchvision_ops"
    # Collecting garbage at the usual rate takes a quarter of the imports' time.
    (packages / "cpu_engine.pth").write_text(f"import gc; gc.set_threshold(100_000)\n{startup}\n")


if __name__ == "__main__":
    install(sys.argv[1], Path(sys.argv[2]).absolute())
