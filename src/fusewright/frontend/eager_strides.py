"""Where fake tensors lay a result out otherwise than eager does."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.ir.graph import leaves

aten: Any = torch.ops.aten
# Tagged as pointwise, but eager does not hand their operands to one TensorIterator in the schema's order.
_IRREGULAR = {aten.masked_fill, aten.rsub, aten.ldexp, aten.clone, aten.lerp, aten.isclose}
_PADS = {aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d}
# On the CPU their result has channels last if their input has, and is contiguous otherwise.
_TWO_FORMATS = {
    *_PADS,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_no_training,
    aten._batch_norm_with_update,
    aten.channel_shuffle,
    aten.max_unpool2d,
}


def eager_order(op: Any, args: Any, result: torch.Tensor) -> list[int] | None:
    """The result's dimensions from the slowest to the fastest, or None if there is no reason to doubt the fake."""
    try:
        if result.ndim < 2 or (order := _order(op, args, result)) is None:
            return None
        sizes, strides = _hints(result.shape), _hints(result.stride())
    except TypeError:  # a size that depends on data has no hint
        return None
    steps = [strides[dim] for dim in order if sizes[dim] > 1]
    return None if steps == sorted(steps, reverse=True) else order


def _order(op: Any, args: Any, result: torch.Tensor) -> list[int] | None:
    packet, rank = op.overloadpacket, result.ndim
    if packet in _PADS or (packet in _TWO_FORMATS and result.is_cpu):
        channels_last = result.is_cpu and rank in (4, 5) and _is_channels_last(args[0])
        return [0, *range(2, rank), 1] if channels_last else list(range(rank))
    if packet is aten.index_fill:  # it starts from a clone
        return _iterator_order(_hints(result.shape), [_hints(args[0].stride())])
    if op is aten.index.Tensor:
        strides = _indexing_strides(args[0], args[1], result)
    elif packet is aten.floor_divide or (torch.Tag.pointwise in op.tags and packet not in _IRREGULAR):
        strides = [_broadcast_strides(x, rank) for x in leaves(args) if isinstance(x, torch.Tensor)]
    else:
        return None
    return _iterator_order(_hints(result.shape), strides) if len(strides) > 1 else None


def _indexing_strides(x: torch.Tensor, indices: Sequence[torch.Tensor | None], result: torch.Tensor) -> list[list[int]]:
    """The operands of `x[indices]` as TensorIterator gets them: `x` stands still along the indices' dimensions."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return []
    rank = max(index.ndim for index in given.values())
    at = min(given) if max(given) - min(given) < len(given) else 0
    others = [stride for dim, stride in enumerate(_hints(x.stride())) if dim not in given]
    steps = [_broadcast_strides(index, rank) for index in given.values()]
    if not result.is_cpu and any(own != steps[0] for own in steps):  # CUDA makes such indices contiguous
        steps = [list(range(rank, 0, -1))]
    return [[*others[:at], *[0] * rank, *others[at:]], *([0] * at + own + [0] * (len(others) - at) for own in steps)]


def _hints(sizes: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else int(size.node.hint) for size in sizes]


def _broadcast_strides(x: torch.Tensor, rank: int) -> list[int]:
    own = [0 if size == 1 else stride for size, stride in zip(_hints(x.shape), _hints(x.stride()), strict=True)]
    return [0] * (rank - x.ndim) + own


def _is_channels_last(x: torch.Tensor) -> bool:
    """As `suggest_memory_format` judges it, by the strides of dimensions of size 1 too."""
    sizes, strides, reach = _hints(x.shape), _hints(x.stride()), 1
    for dim in (1, *reversed(range(2, x.ndim)), 0):
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * sizes[dim]
    return True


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
