"""Functions that generated kernels call. They keep to what every Triton has, its interpreter included."""

import triton
import triton.language as tl


@triton.jit
def from_bfloat16(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def to_bfloat16(x):
    """The bits of the nearest value, with ties to even. The interpreter's own cast cuts the rest off."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16)


@triton.jit
def maximum(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def or_nan(folded, x):
    """`tl.max` and `tl.min` pass over a NaN, which in PyTorch wins."""
    nan = tl.sum(tl.where(x != x, x, 0), 1, keep_dims=True)
    return tl.where(nan != nan, nan, folded)


@triton.jit
def tanh(x):
    """Near zero the difference would cancel, so a series stands in."""
    square = x * x
    series = x + x * square * (square * (square * (square * 62 / 2835 - 17 / 315) + 2 / 15) - 1 / 3)
    return tl.where(tl.abs(x) < 0.03125, series, 1 - 2 / (tl.exp(2 * x) + 1))
