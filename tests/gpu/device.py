"""Where the GPU path runs. On a CPU, float32 allows sharp bounds, and bfloat16 tries the bounds that a GPU gets."""

import os

import torch

ON_GPU = os.getenv("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
IN_BFLOAT16 = ON_GPU or os.getenv("INTERPRET_BFLOAT16") == "1"
DTYPE_NAME = "bfloat16" if IN_BFLOAT16 else "float32"
DTYPE = getattr(torch, DTYPE_NAME)


def draw(*shape, dtype=DTYPE):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_near(result, expected, in_bfloat16=0.02):
    error = (result.double() - expected.double()).norm() / expected.double().norm()
    assert error < (in_bfloat16 if IN_BFLOAT16 else 1e-5)
