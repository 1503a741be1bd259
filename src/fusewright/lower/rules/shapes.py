"""Ops that move elements to places fixed by the sizes: joining, padding, reversing, repeating, masking."""

from collections.abc import Callable, Sequence
from functools import partial

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, concat, iota, where
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size, maximum
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.promotion import Operand, like, result_type

# A kernel branches on every piece of a concatenation, so with more than this PyTorch's copy is faster.
MAX_PIECES = 8


def resized(x: Value, dim: int, size: Size) -> list[Size]:
    """The sizes of `x` with one replaced."""
    sizes = list(x.sizes)
    sizes[dim] = size
    return sizes


def merge_with_next(x: Value, dim: int) -> Value:
    """Dimensions `dim` and `dim + 1` as one. Unlike `reshape`, it keeps the order of the others in memory."""
    (outer, inner), (outer_stride, inner_stride) = x.sizes[dim : dim + 2], x.strides[dim : dim + 2]
    sizes = (*x.sizes[:dim], outer * inner, *x.sizes[dim + 2 :])
    if 1 not in (outer, inner) and outer_stride != inner * inner_stride:
        return x.reshape(sizes)
    return x.restride(sizes, (*x.strides[:dim], outer_stride if inner == 1 else inner_stride, *x.strides[dim + 2 :]))


def repeat_each(x: Value, dim: int, count: Size) -> Value:
    order = [each + (each > dim) for each in x.layout.order]
    order.insert(order.index(dim) + 1, dim + 1)
    repeated = x.unsqueeze(dim + 1).narrow(dim + 1, 0, count)
    return merge_with_next(repeated.copy(Layout.dense(repeated.sizes, order)), dim)


@lowers(aten.cat)
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    pieces = [x for x in tensors if x.numel != 0]
    if len(pieces) > MAX_PIECES:
        raise Unsupported(f"it joins more than {MAX_PIECES} tensors")
    if any(x.ndim != pieces[0].ndim or resized(x, dim, 1) != resized(pieces[0], dim, 1) for x in pieces):
        raise Unsupported("the pieces' other sizes are not known to be equal")
    dtype = result_type(*tensors)
    return concat([x.to(dtype) for x in pieces], dim)


@lowers(aten.stack)
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat([x.unsqueeze(dim) for x in tensors], dim)


def _margins(padding: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    """A dimension, and the amounts before and after it. Padding is given from the last dimension backwards."""
    return [(-1 - pair, padding[2 * pair], padding[2 * pair + 1]) for pair in range(len(padding) // 2)]


def _crop(x: Value, dim: int, before: Size, after: Size) -> Value:
    """Negative padding removes elements."""
    start = maximum(-before, 0)
    return x.narrow(dim, start, x.sizes[dim] - start - maximum(-after, 0))


@lowers(aten.constant_pad_nd)
def constant_pad(x: Value, padding: Sequence[Size], value: Operand = 0) -> Value:
    filler = like(x, value)
    for dim, before, after in _margins(padding):
        x = _crop(x, dim, before, after)
        left, right = (filler.expand(resized(x, dim, maximum(amount, 0))) for amount in (before, after))
        x = concat([left, x, right], dim)
    return x


def _mirrored(x: Value, dim: int, before: Size, after: Size) -> tuple[Value, Value]:
    return x.narrow(dim, before, before, -1), x.narrow(dim, x.sizes[dim] - 2, after, -1)


def _repeated(x: Value, dim: int, before: Size, after: Size) -> tuple[Value, Value]:
    return x.narrow(dim, 0, before, 0), x.narrow(dim, x.sizes[dim] - 1, after, 0)


def _edge_pad(edges: Callable[..., tuple[Value, Value]], x: Value, padding: Sequence[Size]) -> Value:
    for dim, before, after in _margins(padding):
        left, right = edges(x, dim, maximum(before, 0), maximum(after, 0))
        x = _crop(concat([left, x, right], dim), dim, before, after)
    return x


lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(partial(_edge_pad, _mirrored))
lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(partial(_edge_pad, _repeated))


@lowers(aten.flip)
def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = x.narrow(dim, x.sizes[dim] - 1, x.sizes[dim], -1)
    return x


@lowers(aten.roll)
def roll(x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return roll(x.reshape([x.numel]), shifts, [0]).reshape(x.sizes)
    for shift, dim in zip(shifts, dims, strict=True):
        wrapped = shift % x.sizes[dim]
        kept = x.sizes[dim] - wrapped
        x = concat([x.narrow(dim, kept, wrapped), x.narrow(dim, 0, kept)], dim)
    return x


@lowers(aten.repeat)
def repeat(x: Value, repeats: Sequence[Size]) -> Value:
    x = x.expand([1] * (len(repeats) - x.ndim) + list(x.sizes))
    pairs = list(zip(repeats, x.sizes, strict=True))
    tiled = x.restride([size for pair in pairs for size in pair], [step for own in x.strides for step in (0, own)])
    return tiled.reshape([count * size for count, size in pairs])


def _diagonal_number(x: Value) -> Value:
    return iota(x.sizes[-2:], 1, x.device) - iota(x.sizes[-2:], 0, x.device)


@lowers(aten.tril)
def tril(x: Value, diagonal: Size = 0) -> Value:
    return where(_diagonal_number(x) <= diagonal, x, 0)


@lowers(aten.triu)
def triu(x: Value, diagonal: Size = 0) -> Value:
    return where(_diagonal_number(x) >= diagonal, x, 0)


@lowers(aten.pixel_shuffle)
def pixel_shuffle(x: Value, factor: int) -> Value:
    channels, batch = x.sizes[-3] // factor**2, x.ndim - 3
    blocks = x.unflatten(batch, [channels, factor, factor])
    interleaved = blocks.permute([*range(batch), *(batch + dim for dim in (0, 3, 1, 4, 2))])
    return interleaved.reshape([*x.sizes[:batch], channels, x.sizes[-2] * factor, x.sizes[-1] * factor])
