"""Reads and writes through tensors of indices, and writes to a part of a tensor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, broadcast_sizes, full, gather, scan, scatter, where
from fusewright.ir.graph import Node
from fusewright.ir.primitives import Indexed, identity
from fusewright.ir.sizes import Size, ceil_div, hint, maximum, minimum, provably_le
from fusewright.lower.registry import aten, lowers, writes
from fusewright.lower.rules.arithmetic import floor_divide
from fusewright.lower.rules.promotion import Operand, like

_MASK_TYPES = (torch.bool, torch.uint8)
# Devices can change these atomically.
_ACCUMULATING_TYPES = (torch.float64, torch.float32, torch.int64, torch.int32)


class Selection(NamedTuple):
    """Elements of a tensor chosen by indices, as `gather` and `scatter` take them."""

    origin: Value
    indices: Sequence[Value]
    dims: Sequence[Indexed]

    def read(self) -> Value:
        return gather(*self)

    def write(self, values: Operand, add: bool = False) -> Node:
        return self.update(values, "sum" if add else None)

    def update(self, values: Operand, fold: str | None) -> Node:
        """Fold the values into the elements with a reduction, or with None replace them."""
        origin = self.origin
        if fold and origin.dtype not in _ACCUMULATING_TYPES:
            raise Unsupported(f"{origin.dtype} has no atomic operations")
        values = like(origin, values)
        if broadcast_sizes(origin.sizes, values.sizes) != origin.sizes:
            raise Unsupported("the values are not known to fit the indexed elements")
        may_race = any(index.numel != 1 for index in self.indices) and (fold or values.numel != 1)
        if may_race and origin.device.type != "cpu" and torch.are_deterministic_algorithms_enabled():
            raise Unsupported("repeated indices must be written in a fixed order")
        return scatter(origin, values, self.indices, self.dims, fold)


def _indexed(x: Value, dim: int, index: Value, wraps: bool, error: type[Exception]) -> Indexed:
    if x.sizes[dim] == 0:
        raise Unsupported("it indexes an empty dimension")
    if index.device != x.device:
        raise Unsupported("its indices are on another device")
    return Indexed(x.sizes[dim], x.strides[dim], wraps, error)


def select_by_indices(
    x: Value, indices: Sequence[Value | None], wraps: bool = True, error: type[Exception] = IndexError
) -> Selection:
    """`x[indices]`. The indices' dimensions replace the indexed ones if those are adjacent, or else come first."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in _MASK_TYPES for index in given.values()):
        raise Unsupported("a mask selects a number of elements that depends on data")
    shape = broadcast_sizes(*(index.sizes for index in given.values()))
    others = x.squeeze(list(given))
    at = min(given) if max(given) - min(given) < len(given) else 0
    origin = others.restride(
        (*others.sizes[:at], *shape, *others.sizes[at:]),
        (*others.strides[:at], *[0] * len(shape), *others.strides[at:]),
    )
    trailing = others.ndim - at
    aligned = [i.restride((*i.sizes, *[1] * trailing), (*i.strides, *[0] * trailing)) for i in given.values()]
    return Selection(origin, aligned, [_indexed(x, dim, index, wraps, error) for dim, index in given.items()])


def _at_least_1d(x: Value) -> Value:
    return x if x.ndim else x.unsqueeze(0)


def _select_slices(x: Value, dim: int, index: Value, wraps: bool, error: type[Exception] = IndexError) -> Selection:
    """As `index_select` does."""
    x = _at_least_1d(x)
    return select_by_indices(x, [*[None] * (dim % x.ndim), _at_least_1d(index)], wraps, error)


def _select_elements(x: Value, dim: int, index: Value) -> Selection:
    """As `gather` does."""
    x, index = _at_least_1d(x), _at_least_1d(index)
    strides = list(x.strides)
    strides[dim] = 0
    origin = _corner(x.restride(x.sizes, strides), index, dim)
    return Selection(origin, [index], [_indexed(x, dim, index, False, RuntimeError)])


def _corner(x: Value, index: Value, unbounded: int | None = None) -> Value:
    """The first elements of `x`, as many in each dimension as `index` has."""
    bounded = [dim for dim in range(x.ndim) if unbounded is None or dim != unbounded % x.ndim]
    if not all(provably_le(index.sizes[dim], x.sizes[dim]) for dim in bounded):
        raise Unsupported("the indices are not known to be as few as the elements")
    return x.restride(index.sizes, x.strides)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    return select_by_indices(x, indices).read()


@lowers(aten.embedding)
def embedding(table: Value, ids: Value, *gradient_options: Any) -> Value:
    return select_by_indices(table, [ids], wraps=False).read()


@lowers(aten.index_select)
def index_select(x: Value, dim: int, index: Value) -> Value:
    error = RuntimeError if x.ndim > 1 and dim % x.ndim == 1 else IndexError
    selected = _select_slices(x, dim, index, False, error).read()
    return selected if x.ndim else selected.squeeze([0])


@lowers(aten.gather)
def gather_elements(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    selected = _select_elements(x, dim, index).read()
    return selected if index.ndim else selected.squeeze([0])


@lowers(aten.take)
def take(x: Value, index: Value) -> Value:
    return select_by_indices(x.reshape([x.numel]), [index]).read()


def _put_under_mask(x: Value, dim: int, mask: Value, value: Value, accumulate: bool) -> Node:
    if mask.sizes != x.sizes[dim : dim + mask.ndim] or mask.device != x.device:
        raise Unsupported("the mask is not known to match the tensor")
    if accumulate and x.dtype == torch.bool:
        raise Unsupported("it accumulates truth values")
    trailing = x.ndim - dim - mask.ndim
    mask = mask.restride((*mask.sizes, *[1] * trailing), (*mask.strides, *[0] * trailing)).to(torch.bool)
    value = like(x, value.restride((), ()))
    return scatter(x, where(mask, x + value if accumulate else value, x))


@writes(aten.index_put, aten._index_put_impl, aten._unsafe_index_put)
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False, unsafe: bool = False
) -> Node:
    (dim, first), *rest = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if first.dtype in _MASK_TYPES and not rest and values.numel == 1:
        return _put_under_mask(x, dim, first, values, accumulate)
    return select_by_indices(x, indices).write(values, accumulate)


@writes(aten.index_copy)
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Node:
    return _select_slices(x, dim, index, wraps=False).write(source)


@writes(aten.index_fill)
def index_fill(x: Value, dim: int, index: Value, value: Operand) -> Node:
    return _select_slices(x, dim, index, wraps=True).write(value)


@writes(aten.index_add)
def index_add(x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1) -> Node:
    # In this case eager hands the work to scatter_add, which raises another error.
    scatters = x.ndim > 1 and dim % x.ndim in (0, x.ndim - 1) and index.dtype == torch.int64 and alpha == 1
    selection = _select_slices(x, dim, index, False, RuntimeError if scatters else IndexError)
    return selection.write(source if alpha == 1 else source * like(source, alpha), add=True)


def _scattered(source: Operand, index: Value) -> Operand:
    if index.numel == 0:
        raise Unsupported("there are no indices")
    return _corner(source, _at_least_1d(index)) if isinstance(source, Value) and source.ndim else source


@writes(aten.scatter)
def scatter_elements(x: Value, dim: int, index: Value, source: Operand, reduce: str | None = None) -> Node:
    fold = {None: None, "add": "sum", "multiply": "prod"}[reduce]
    return _select_elements(x, dim, index).update(_scattered(source, index), fold)


@writes(aten.scatter_add)
def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Node:
    return scatter_elements(x, dim, index, source, "add")


def _reduce_into(
    x: Value, select: Callable[[Value], Selection], source: Operand, reduce: str, include_self: bool
) -> Node | Value:
    fold = {"mean": "sum", "max": "amax", "min": "amin"}.get(reduce, reduce)
    if x.dtype not in _ACCUMULATING_TYPES:
        raise Unsupported(f"{x.dtype} has no atomic operations")
    if include_self and reduce != "mean":
        return select(x).update(source, fold)
    start = x.copy()  # `source` may share a storage with `x`, and is read after the first write
    if not include_self:
        start = Value(*select(start).write(identity(fold, x.dtype)).whole)
    total = Value(*select(start).update(source, fold).whole)
    if reduce != "mean":
        return total
    counts = Value(*select(full(x.sizes, int(include_self), x.dtype, x.device).copy()).write(1, add=True).whole)
    counts = where(counts.eq(0), 1, counts)
    return total / counts if x.dtype.is_floating_point else floor_divide(total, counts)


@writes(aten.scatter_reduce)
def scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Node | Value:
    values = _scattered(source, index)
    return _reduce_into(x, lambda home: _select_elements(home, dim, index), values, reduce, include_self)


@writes(aten.index_reduce)
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Node | Value:
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise Unsupported(f"eager has no reduction {reduce!r}")
    return _reduce_into(x, lambda home: _select_slices(home, dim, index, False), source, reduce, include_self)


@lowers(aten.masked_scatter)
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    if not provably_le(1, source.numel):
        raise Unsupported("the source may be empty")
    sizes = broadcast_sizes(x.sizes, mask.sizes)
    chosen = mask.to(torch.bool).expand(sizes)
    taken = scan("cumsum", chosen.to(torch.int64).reshape([chosen.numel]), 0).reshape(sizes)
    values = select_by_indices(source.reshape([source.numel]), [where(chosen, taken - 1, 0)], False, RuntimeError)
    return where(chosen, values.read(), x)


def _from_start(position: Size, size: Size) -> Size:
    if provably_le(0, position):
        return position
    if provably_le(position, -1):
        return position + size
    raise Unsupported(f"the sign of the position {position} is unknown")


@writes(aten.slice_scatter)
def slice_scatter(
    x: Value, source: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: Size = 1
) -> Node:
    size = x.sizes[dim]
    first = 0 if start is None else minimum(maximum(_from_start(start, size), 0), size)
    last = size if end is None else minimum(maximum(_from_start(end, size), first), size)
    # Symbolic lengths are often equal without looking so. PyTorch has guarded on their being equal.
    if hint(ceil_div(last - first, step)) != hint(source.sizes[dim]):
        raise Unsupported("the source is not as long as the slice")
    return scatter(x.narrow(dim, first, source.sizes[dim], step), source)


@writes(aten.select_scatter)
def select_scatter(x: Value, source: Value, dim: int, position: Size) -> Node:
    return scatter(x.narrow(dim, _from_start(position, x.sizes[dim]), 1).squeeze([dim]), source)
