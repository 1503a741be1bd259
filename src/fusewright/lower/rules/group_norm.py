"""The backward op of group norm."""

from collections.abc import Sequence

from fusewright.errors import Unsupported
from fusewright.ir.build import Value
from fusewright.ir.sizes import Size
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.promotion import like
from fusewright.lower.rules.reductions import average
from fusewright.lower.rules.shapes import merge_with_next


@lowers(aten.native_group_norm_backward)
def group_norm_backward(
    grad: Value,
    x: Value,
    mean: Value,
    scale: Value,
    weight: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    wanted: Sequence[bool],
) -> list[Value | None]:
    if x.sizes[:2] != (batch, channels) or grad.sizes != x.sizes or x.numel == 0:
        raise Unsupported("the batch and the channels are not the first two dimensions")
    split, pixels = (groups, channels // groups), range(3, x.ndim + 1)
    grad, wide = (each.to_compute_type().unflatten(1, split) for each in (grad, x))
    mean, scale = (like(wide, each).unflatten(1, [groups] + [1] * (x.ndim - 1)) for each in (mean, scale))
    standard = (wide - mean) * scale
    # All three gradients follow from two sums over each channel's pixels.
    sums = (grad * standard).sum(*pixels), grad.sum(*pixels)
    factor = like(wide, 1 if weight is None else weight.unflatten(0, [*split] + [1] * len(pixels)))
    slope, shift = (average(each * factor, [2]) / like(wide, area) for each in sums)
    gradients = (
        merge_with_next(((grad * factor - shift - standard * slope) * scale).to(x.dtype), 1),
        *(each.sum(0).reshape([channels]) for each in sums),
    )
    return [gradient if needed else None for gradient, needed in zip(gradients, wanted, strict=True)]
