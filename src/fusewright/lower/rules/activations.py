"""Activation functions. One of several steps works in the compute type and rounds once."""

import math

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, where
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.elementwise import absolute, clamp, minimum
from fusewright.lower.rules.promotion import Operand, float_type, like, on_cpu

# GELU's approximation is x * (1 + tanh(GELU_SCALE * (x + GELU_CUBIC * x ** 3))) / 2.
GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def exp(x: Value) -> Value:
    return elementwise("exp", x)


def _softplus(x: Value) -> Value:
    return elementwise("log1p", exp(x))


def as_threshold_operand(x: Value) -> Value:
    """The CPU compares 16-bit floats with a threshold in float32. CUDA rounds the threshold."""
    return x.to_compute_type() if on_cpu(x) else x


@lowers(aten.relu)
def relu(x: Value) -> Value:
    return elementwise("maximum", x, 0)


@lowers(aten.sigmoid)
def sigmoid(x: Value) -> Value:
    dtype = float_type(x)
    return elementwise("sigmoid", x.to(dtype))


@lowers(aten.silu)
def silu(x: Value) -> Value:
    wide = x.to_compute_type()
    return wide * sigmoid(wide)


@lowers(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    wide = x.to_compute_type()
    if approximate == "none":
        return wide * elementwise("normal_cdf", wide)
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
    return wide * sigmoid(wide * elementwise("fma", wide * wide, 2 * GELU_SCALE * GELU_CUBIC, 2 * GELU_SCALE))


@lowers(aten.mish)
def mish(x: Value) -> Value:
    wide = x.to_compute_type()
    return wide * elementwise("tanh", _softplus(wide))


@lowers(aten.softplus)
def softplus(x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    wide = x.to_compute_type()
    if beta == 1:
        return where(wide > like(wide, threshold), wide, _softplus(wide))
    scaled = wide * like(wide, beta)
    return where(scaled > like(wide, threshold), wide, _softplus(scaled) / like(wide, beta))


@lowers(aten.log_sigmoid_forward)
def log_sigmoid(x: Value) -> tuple[Value, Value | None]:
    wide = x.to_compute_type()
    decay = exp(-absolute(wide))
    return minimum(wide, 0) - elementwise("log1p", decay), decay if on_cpu(x) else None


@lowers(aten.elu)
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    wide = x.to_compute_type()
    negative = elementwise("expm1", wide * like(wide, input_scale)) * (like(wide, alpha) * like(wide, scale))
    return where(wide > 0, wide * like(wide, scale), negative)


@lowers(aten.celu)
def celu(x: Value, alpha: Operand = 1.0) -> Value:
    if alpha == 0:
        raise Unsupported("alpha is zero")
    return elu(x, alpha, 1, 1 / like(x.to(torch.float64), alpha))


@lowers(aten.leaky_relu)
def leaky_relu(x: Value, slope: Operand = 0.01) -> Value:
    wide = x.to_compute_type()
    return where(wide > 0, wide, wide * like(wide, slope))


@lowers(aten._prelu_kernel)
def prelu(x: Value, weight: Value) -> Value:
    return where(x > 0, x, x * weight)


@lowers(aten.hardtanh)
def hardtanh(x: Value, low: Operand = -1, high: Operand = 1) -> Value:
    return clamp(x, like(x, low), like(x, high))


def _sixth(x: Value) -> Value:
    return x / 6 if on_cpu(x) else x * (1 / 6)


@lowers(aten.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return _sixth(clamp(x.to_compute_type() + 3, 0, 6))


@lowers(aten.hardswish)
def hardswish(x: Value) -> Value:
    wide = x.to_compute_type()
    return _sixth(wide * clamp(wide + 3, 0, 6))


@lowers(aten.threshold)
def threshold(x: Value, limit: Operand, value: Operand) -> Value:
    compared = as_threshold_operand(x)
    return where(compared <= like(compared, limit), like(x, value), x)


@lowers(aten.hardshrink)
def hardshrink(x: Value, limit: Operand = 0.5) -> Value:
    return where(absolute(x) <= like(x, limit), 0, x)


@lowers(aten.softshrink)
def softshrink(x: Value, limit: Operand = 0.5) -> Value:
    x = as_threshold_operand(x)
    width = like(x, limit)
    return where(absolute(x) <= width, 0, x - elementwise("copysign", width, x))


@lowers(aten.glu)
def glu(x: Value, dim: int = -1) -> Value:
    half = x.sizes[dim] // 2
    return x.narrow(dim, 0, half).to_compute_type() * sigmoid(x.narrow(dim, half, half).to_compute_type())
