"""Where the GPU path runs. Triton's interpreter has no arithmetic in bfloat16, and float32 allows sharper bounds."""

import os

import torch

ON_GPU = os.getenv("TRITON_INTERPRET") != "1"
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE_NAME = "bfloat16" if ON_GPU else "float32"
DTYPE = getattr(torch, DTYPE_NAME)


def draw(*shape, dtype=DTYPE):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_near(result, expected, in_bfloat16=0.02):
    error = (result.double() - expected.double()).norm() / expected.double().norm()
    assert error < (in_bfloat16 if ON_GPU else 1e-5)
