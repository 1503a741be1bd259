"""The backward ops of common layers."""

import math
from collections.abc import Sequence

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, full, where
from fusewright.ir.sizes import Size, provably_le
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.activations import GELU_CUBIC, GELU_SCALE, as_threshold_operand, exp, sigmoid
from fusewright.lower.rules.arithmetic import mul
from fusewright.lower.rules.indexing import select_by_indices, select_scatter, slice_scatter
from fusewright.lower.rules.promotion import Operand, like, promote, promote_to_compute_type
from fusewright.lower.rules.reductions import average
from fusewright.lower.rules.shapes import constant_pad


@lowers(aten.threshold_backward)
def threshold_backward(grad: Value, x: Value, limit: Operand) -> Value:
    grad, x = promote(grad, x)
    compared = as_threshold_operand(x)
    return where(compared <= like(compared, limit), 0, grad)


@lowers(aten.leaky_relu_backward)
def leaky_relu_backward(grad: Value, x: Value, slope: Operand, x_is_result: bool) -> Value:
    grad, x = promote_to_compute_type(grad, x)
    return where(x > 0, grad, grad * like(grad, slope))


@lowers(aten.sigmoid_backward)
def sigmoid_backward(grad: Value, y: Value) -> Value:
    grad, y = promote_to_compute_type(grad, y)
    return grad * (1 - y) * y


@lowers(aten.tanh_backward)
def tanh_backward(grad: Value, y: Value) -> Value:
    grad, y = promote_to_compute_type(grad, y)
    return grad * elementwise("fma", -y, y, 1)


@lowers(aten.silu_backward)
def silu_backward(grad: Value, x: Value) -> Value:
    grad, x = promote_to_compute_type(grad, x)
    gate = sigmoid(x)
    return grad * gate * elementwise("fma", x, 1 - gate, 1)


@lowers(aten.gelu_backward)
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    grad, x = promote_to_compute_type(grad, x)
    square = x * x
    if approximate == "none":
        gate, slope = elementwise("normal_cdf", x), exp(square * -0.5) * (2 * math.pi) ** -0.5
    else:
        gate = sigmoid(x * elementwise("fma", square, 2 * GELU_SCALE * GELU_CUBIC, 2 * GELU_SCALE))
        slope = gate * (1 - gate) * elementwise("fma", square, 6 * GELU_SCALE * GELU_CUBIC, 2 * GELU_SCALE)
    return grad * elementwise("fma", x, slope, gate)


@lowers(aten.native_dropout_backward)
def dropout_backward(grad: Value, mask: Value, scale: float) -> Value:
    return mul(mul(grad, mask), scale)


@lowers(aten._softmax_backward_data)
def softmax_backward(grad: Value, y: Value, dim: int, input_dtype: torch.dtype) -> Value:
    grad, y = promote_to_compute_type(grad, y)
    return y * (grad - (grad * y).sum(dim))


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Value, y: Value, dim: int, input_dtype: torch.dtype) -> Value:
    grad, y = promote_to_compute_type(grad, y)
    return grad - exp(y) * grad.sum(dim)


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Sequence[Size],
    mean: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value | None]:
    outer, inner = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    grad, x, mean, scale = promote_to_compute_type(grad, x, mean, scale)
    standard = (x - mean) * scale
    weighted = grad if weight is None else grad * like(grad, weight)
    gradients = (
        (weighted - average(weighted, inner) - standard * average(weighted * standard, inner)) * scale,
        (grad * standard).sum(*outer).squeeze(outer),
        grad.sum(*outer).squeeze(outer),
    )
    return [gradient if needed else None for gradient, needed in zip(gradients, wanted, strict=True)]


def _zeros(sizes: Sequence[Size], x: Value) -> Value:
    """In memory of their own, so that they can be written to."""
    return full(sizes, 0, x.dtype, x.device).copy()


@lowers(aten.select_backward)
def select_backward(grad: Value, sizes: Sequence[Size], dim: int, position: Size) -> Value:
    return Value(*select_scatter(_zeros(sizes, grad), grad, dim, position).whole)


@lowers(aten.slice_backward)
def slice_backward(grad: Value, sizes: Sequence[Size], dim: int, start: Size, end: Size, step: Size) -> Value:
    dim %= len(sizes)
    if step == 1 and provably_le(0, start) and provably_le(start + grad.sizes[dim], sizes[dim]):
        margins = [start, sizes[dim] - start - grad.sizes[dim]]  # padding fuses with its readers, and a write does not
        return constant_pad(grad, [*[0, 0] * (len(sizes) - 1 - dim), *margins])
    return Value(*slice_scatter(_zeros(sizes, grad), grad, dim, start, end, step).whole)


@lowers(aten.embedding_dense_backward)
def embedding_backward(grad: Value, ids: Value, rows: Size, padding_id: Size, by_frequency: bool) -> Value:
    if by_frequency:
        raise Unsupported("it scales by how often each id occurs")
    terms = where(ids.to(torch.int64).ne(padding_id).unsqueeze(-1), grad.to_compute_type(), 0)
    table = select_by_indices(_zeros([rows, grad.sizes[-1]], terms), [ids], wraps=False)
    return Value(*table.write(terms, add=True).whole)
