"""Softmax, its loss and the normalisation layers, as compositions of reductions in the compute type."""

import math
from collections.abc import Sequence

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, elementwise, gather, where
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import Indexed
from fusewright.ir.sizes import Size
from fusewright.lower.registry import Context, aten, lowers
from fusewright.lower.rules.activations import exp
from fusewright.lower.rules.indexing import select_by_indices
from fusewright.lower.rules.promotion import like
from fusewright.lower.rules.reductions import average, centre_of
from fusewright.lower.rules.shapes import merge_with_next


@lowers(aten._softmax)
def softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    wide = x.to_compute_type()
    weights = exp(wide - wide.amax(dim))
    return weights * (1 / weights.sum(dim))


@lowers(aten._safe_softmax)
def safe_softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """A row of nothing but -inf gives zeros."""
    wide = x.to(dtype or x.dtype).to_compute_type()
    peak = wide.amax(dim)
    weights = exp(wide - peak)
    return where(peak.eq(-math.inf), 0, weights * (1 / weights.sum(dim)))


@lowers(aten._log_softmax)
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    wide = x.to_compute_type()
    shifted = wide - wide.amax(dim)
    return shifted - elementwise("log", exp(shifted).sum(dim))


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignored: Size) -> tuple[Value, Value]:
    """The loss, and the sum of the weights. `reduction` is 0 for none, 1 for the mean and 2 for the sum."""
    if x.ndim == 1 or x.numel == 0:
        raise Unsupported("it has no batch")
    target = target.to(torch.int64)
    counts = target.ne(ignored)
    index, classes = where(counts, target, 0), x.sizes[1]
    chosen = gather(x.squeeze([1]), [index], [Indexed(classes, x.strides[1], False)]).to_compute_type()
    share = like(chosen, 1) if weight is None else like(chosen, select_by_indices(weight, [index], False).read())
    losses, dims = where(counts, -chosen * share, 0), range(target.ndim)
    if reduction == 0:
        return losses, like(chosen, 0)
    loss, total = losses.sum(*dims).squeeze(dims), where(counts, share, 0).sum(*dims).squeeze(dims)
    return loss / total if reduction == 1 else loss, total


def _inverse_root(variance: Value, eps: float) -> Value:
    return elementwise("rsqrt", variance + like(variance, eps))


def _standardize(x: Value, dims: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """The standardized values, the mean, and the reciprocal of the standard deviation."""
    wide = x.to_compute_type()
    mean = centre_of(wide, dims)
    deviation = wide - mean
    scale = _inverse_root(average(deviation * deviation, dims), eps)
    return deviation * scale, mean, scale


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is None:
        return x if bias is None else x + like(x, bias)
    return x * like(x, weight) if bias is None else elementwise("fma", x, like(x, weight), like(x, bias))


def _per_channel(parameter: Value, x: Value) -> Value:
    """A vector, shaped to broadcast along dimension 1 of `x`."""
    return parameter.unflatten(0, [parameter.sizes[0]] + [1] * (x.ndim - 2))


@lowers(aten.native_layer_norm)
def layer_norm(
    x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    standard, mean, scale = _standardize(x, range(x.ndim - len(shape), x.ndim), eps)
    return _affine(standard, weight, bias), mean, scale


@lowers(aten._fused_rms_norm)
def rms_norm(x: Value, shape: Sequence[Size], weight: Value | None, eps: float | None) -> tuple[Value, Value]:
    wide = x.to_compute_type()
    mean_square = average(wide * wide, range(x.ndim - len(shape), x.ndim))
    scale = _inverse_root(mean_square, torch.finfo(wide.dtype).eps if eps is None else eps)
    return _affine(wide * scale, weight, None), scale


@lowers(aten._weight_norm_interface)
def weight_norm(direction: Value, length: Value, dim: int = 0) -> tuple[Value, Value]:
    """The weight, and the norms of the direction."""
    if dim not in (0, direction.ndim - 1) or not direction.layout.same_elements(Layout.dense(direction.sizes)):
        raise Unsupported("eager's kernel takes only contiguous weights, and their first or last dimension")
    wide = direction.to_compute_type()
    norms = elementwise("sqrt", (wide * wide).sum(*(other for other in range(wide.ndim) if other != dim)))
    return wide * (like(wide, length).reshape(norms.sizes) / norms), norms.reshape(length.sizes)


@lowers(aten.native_group_norm)
def group_norm(
    x: Value, weight: Value | None, bias: Value | None, batch: Size, channels: Size, area: Size, groups: int, eps: float
) -> tuple[Value, Value, Value]:
    if x.sizes[:2] != (batch, channels):
        raise Unsupported("the batch and the channels are not the first two dimensions")
    split, dims = (groups, channels // groups), range(2, x.ndim + 1)
    standard, mean, scale = _standardize(x.unflatten(1, split), dims, eps)
    weight, bias = (None if p is None else _per_channel(p, x).unflatten(0, split) for p in (weight, bias))
    return merge_with_next(_affine(standard, weight, bias).to(x.dtype), 1), mean.squeeze(dims), scale.squeeze(dims)


@lowers(aten.native_batch_norm, aten.cudnn_batch_norm)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    context: Context,
) -> tuple[Value | None, ...]:
    weight, bias = (None if p is None else _per_channel(p, x) for p in (weight, bias))
    if training and running_mean is None and running_var is None:
        dims = [0, *range(2, x.ndim)]
        standard, mean, scale = _standardize(x, dims, eps)
        out, mean, scale = _affine(standard, weight, bias), mean.squeeze(dims), scale.squeeze(dims)
    elif training or running_mean is None or running_var is None:
        raise Unsupported("it updates running statistics")
    else:
        wide = x.to_compute_type()
        mean, scale = like(wide, running_mean), _inverse_root(like(wide, running_var), eps)
        out = _affine(wide - _per_channel(mean, x), _affine(_per_channel(scale, x), weight, None), bias)
    # Which of the statistics come back, and whether a workspace follows, depends on the op and on the device.
    extras = [result.layout.numel != 0 for result in context.results[1:]]
    if any(extras[2:]):
        raise Unsupported("its backward pass needs the vendor's workspace")
    return out, *(value if wanted else None for value, wanted in zip((mean, scale, None), extras, strict=False))


@lowers(aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update)
def inference_batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    momentum: float,
    eps: float,
    *,
    context: Context,
) -> tuple[Value | None, ...]:
    return batch_norm(x, weight, bias, running_mean, running_var, False, momentum, eps, context=context)


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    context: Context,
) -> tuple[Value | None, ...]:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps, context=context)
