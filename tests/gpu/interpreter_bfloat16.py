"""Triton's interpreter multiplies bfloat16 as integers, and truncates to it. This has it do as a GPU does."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

stock_dot, stock_cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl


def widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def cast(builder, handle, to):
    if to.scalar != tl.bfloat16:
        return stock_cast(builder, widened(handle), to)
    return TensorHandle(torch.tensor(handle.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


InterpreterBuilder.cast_impl = cast
InterpreterBuilder.create_dot = lambda builder, a, b, *rest: stock_dot(builder, widened(a), widened(b), *rest)
