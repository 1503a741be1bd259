"""Where fake tensors lay a result out otherwise than eager does."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.ir.graph import leaves

aten: Any = torch.ops.aten
# Tagged as pointwise, but eager does not hand their operands to one TensorIterator in the schema's order.
_IRREGULAR = {aten.masked_fill, aten.rsub, aten.ldexp, aten.clone, aten.lerp, aten.isclose}
_PADS = {aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d}


def eager_order(op: Any, args: Any, result: torch.Tensor) -> list[int] | None:
    """The result's dimensions from the slowest to the fastest, or None if there is no reason to doubt the fake."""
    packet = op.overloadpacket
    if result.ndim < 2 or not (packet in _PADS or packet is aten.floor_divide or torch.Tag.pointwise in op.tags):
        return None
    operands = [x for x in leaves(args) if isinstance(x, torch.Tensor)]
    try:
        sizes = _hints(result.shape)
        strides = [_broadcast_strides(x, sizes) for x in operands if x.ndim]
    except TypeError:  # a size that depends on data has no hint
        return None
    if packet in _PADS:
        channels_last = result.is_cpu and result.ndim == 2 + int(packet.__name__[-2]) and _is_channels_last(strides[0])
        order = [0, *range(2, result.ndim), 1] if channels_last else list(range(result.ndim))
    elif len(strides) < 2 or packet in _IRREGULAR:
        return None
    else:
        order = _iterator_order(sizes, strides)
    steps = [step for dim in order if sizes[dim] > 1 for step in _hints([result.stride(dim)])]
    return None if steps == sorted(steps, reverse=True) else order


def _hints(sizes: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else int(size.node.hint) for size in sizes]


def _broadcast_strides(x: torch.Tensor, sizes: list[int]) -> list[int]:
    own = [0 if size == 1 else stride for size, stride in zip(_hints(x.shape), _hints(x.stride()), strict=True)]
    return [0] * (len(sizes) - x.ndim) + own


def _is_channels_last(strides: list[int]) -> bool:
    steps = [step for step in (strides[0], *strides[2:], strides[1]) if step]
    return strides[1] != 0 and steps == sorted(steps, reverse=True)


def _iterator_order(sizes: list[int], strides: list[list[int]]) -> list[int]:
    """TensorIterator sorts dimensions by insertion. Of the operands that move along both of two, the first decides."""

    def compare(a: int, b: int) -> int:
        for steps in strides:
            if steps[a] and steps[b] and (steps[a] != steps[b] or sizes[a] > sizes[b]):
                return -1 if steps[a] < steps[b] else 1
        return 0

    fastest_first = list(reversed(range(len(sizes))))
    for start in range(1, len(sizes)):
        moving = start
        for other in reversed(range(start)):
            verdict = compare(fastest_first[other], fastest_first[moving])
            if verdict < 0:
                break
            if verdict > 0:
                fastest_first[other], fastest_first[moving] = fastest_first[moving], fastest_first[other]
                moving = other
    return fastest_first[::-1]
