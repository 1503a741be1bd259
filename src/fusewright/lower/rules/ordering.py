"""`topk` and short sorts, written as reductions, so that they fuse with their neighbours on any device.

Each element of a row gets a rank, which is the number of elements that come before it. Its position is then stored at
that rank. NaN counts as the largest value, and of equal values the earlier comes first, as in a stable sort.
"""

import math
from typing import NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, concat, elementwise, full, gather, iota, make, scatter, where
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import Indexed, identity
from fusewright.ir.sizes import Size, product
from fusewright.lower.registry import aten, lowers
from fusewright.lower.rules.elementwise import isnan
from fusewright.lower.rules.reductions import widened

# Positions lie well below this, which leaves the upper bits of an int32 to say whether an element is NaN.
_TIER = 1 << 30
MAX_ROW = _TIER // 2
# So few of the first elements are found one after another, by a kernel that holds a row this long.
MAX_ROUNDS, MAX_HELD_ROW = 8, 4096
# A symbolic number of rows is taken for this many, so that the form does not depend on the first call.
SYMBOLIC_ROWS = 64
# Blocks start on multiples of this many elements, so that they can be read as vectors.
BLOCK_ALIGNMENT = 8
# Reading an element through an index takes as long as this many comparisons.
GATHER_COST = 16


class _Speeds(NamedTuple):
    """In comparisons of two elements."""

    launch: int  # as many take the time of starting a kernel
    library_call: int  # and of calling PyTorch's sort
    library_element: int  # and of each element that it sorts


_CPU, _ACCELERATOR = _Speeds(1 << 14, 1 << 16, 128), _Speeds(1 << 22, 1 << 25, 256)


class _Keys(NamedTuple):
    """An element comes first if its `value` is larger, or if that is equal and its `order` is smaller."""

    value: Value  # never NaN
    order: Value  # its position, less `_TIER` if that puts NaN in its right place among the infinities

    @staticmethod
    def of(x: Value, positions: Value, descending: bool) -> "_Keys":
        value, order = widened(x), positions.to(torch.int32).expand(x.sizes)
        if not x.dtype.is_floating_point:
            return _Keys(value if descending else ~value, order)
        if descending:
            return _Keys(where(nan := isnan(value), math.inf, value), where(nan, order - _TIER, order))
        return _Keys(where(nan := isnan(value), -math.inf, -value), where(nan, order, order - _TIER))

    @property
    def positions(self) -> Value:
        return self.order & (_TIER - 1)

    @property
    def lowest(self) -> int | float:
        return identity("amax", self.value.dtype)

    def before(self, other: "_Keys") -> Value:
        return (self.value > other.value) | (self.value.eq(other.value) & (self.order < other.order))

    def best(self, among: Value | None = None) -> "_Keys":
        """The first key along the last dimension, which stays with size 1."""
        value = (self.value if among is None else where(among, self.value, self.lowest)).amax(-1)
        has_it = self.value.eq(value) if among is None else self.value.eq(value) & among
        return _Keys(value, where(has_it, self.order, _TIER).amin(-1))

    def of_blocks(self, size: int) -> "_Keys":
        blocks = _Keys(*(part.unflatten(-1, [part.sizes[-1] // size, size]) for part in self))
        return _Keys(*(part.squeeze([-1]) for part in blocks.best())) if size > 1 else self


def _ranks_by_rounds(keys: _Keys, count: int) -> Value:
    """Ranks up to `count`. Each round finds the best of the elements that remain."""
    remains = keys.best().before(keys)
    ranks = remains.to(torch.int32)
    for _ in range(count - 1):
        remains = keys.best(remains).before(keys)
        ranks += remains.to(torch.int32)
    return ranks


def _ranks_by_pairs(keys: _Keys) -> Value:
    own, others = (_Keys(*(part.unsqueeze(dim) for part in keys)) for dim in (-1, -2))
    return others.before(own).to(torch.int32).sum(-1).squeeze([-1])


def _in_order(positions: Value, ranks: Value, count: int) -> Value:
    """The positions whose ranks are below `count`, by rank."""
    ordered = make("empty", (), None, torch.int64, Layout.dense([*ranks.sizes[:-1], count]), ranks.device)
    target = ordered.restride(ranks.sizes, [*ordered.strides[:-1], 0])
    return Value(*scatter(target, positions.expand(ranks.sizes), [ranks], [Indexed(count, 1, False, None)]).whole)


def _at(x: Value, positions: Value) -> Value:
    """Elements of each row. The positions have the dimensions of the rows, and then any others."""
    source = x.restride(positions.sizes, [*x.strides[:-1], *[0] * (positions.ndim - x.ndim + 1)])
    return gather(source, [positions], [Indexed(x.sizes[-1], x.strides[-1], False)])


def _stored(x: Value) -> Value:
    """Keeps fusion from computing `x` again for each pair of its elements, which might round it in two ways."""
    return Value(*scatter(make("empty", (), None, x.dtype, Layout.dense(x.sizes), x.device), x).whole)


def _block_sizes(rows: int, length: int, count: int, speeds: _Speeds) -> list[int]:
    """The cheapest series of ever smaller blocks, each a whole number of the next. The last is one element."""

    def series(levels: int) -> list[int]:
        fan = math.ceil((length / count) ** (1 / levels))
        finest = -(-fan // BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT
        return [size for level in range(levels - 1) if (size := finest * fan**level) * count <= length][::-1] + [1]

    def cost(sizes: list[int]) -> int:
        candidates = [-(-length // sizes[0]), *(count * a // b for a, b in zip(sizes, sizes[1:], strict=False))]
        gathered = count * sum(sizes[:-1])
        return 2 * len(sizes) * speeds.launch + rows * (sum(each**2 for each in candidates) + GATHER_COST * gathered)

    cheapest = min((series(levels) for levels in range(1, length.bit_length() + 1)), key=cost)
    if cost(cheapest) - 2 * speeds.launch > speeds.library_call + rows * length * speeds.library_element:
        raise Unsupported("PyTorch's sort is faster for so many elements")
    return cheapest


def _first_positions(x: Value, count: int, descending: bool) -> Value:
    """Where the first `count` elements of each row are.

    They all lie in the `count` blocks with the best elements. So a long row is cut into blocks, the best blocks are cut
    into smaller ones, and so on down to single elements. Only the first level reads the whole row.
    """
    *rows, length = x.sizes
    assert isinstance(length, int)
    keys = _Keys.of(x, iota(x.sizes, -1, x.device), descending)
    if count <= MAX_ROUNDS and 2 * count <= length <= MAX_HELD_ROW:
        return _in_order(keys.positions, _ranks_by_rounds(keys, count), count)

    known_rows = all_rows if isinstance(all_rows := product(rows), int) else SYMBOLIC_ROWS
    size, *smaller = _block_sizes(known_rows, length, count, _CPU if x.device.type == "cpu" else _ACCELERATOR)
    # Places past the end get the lowest value and a late position, so they come after every element.
    padding = [*rows, -length % size]
    value = concat([keys.value, full(padding, keys.lowest, keys.value.dtype, x.device)], -1)
    order = concat([keys.order, full(padding, _TIER - 1, torch.int32, x.device)], -1)
    keys = _Keys(value, order).of_blocks(size)
    for finer in smaller:
        starts = _in_order(keys.positions - elementwise("rest", keys.positions, size), _ranks_by_pairs(keys), count)
        positions = starts.unsqueeze(-1) + iota([size], 0, x.device)
        keys = _Keys.of(_at(x, elementwise("minimum", positions, length - 1)), positions, descending)
        inside = positions < length
        parts = where(inside, keys.value, keys.lowest), where(inside, keys.order, keys.positions)
        keys, size = _Keys(*(part.reshape([*rows, count * size]) for part in parts)).of_blocks(finer), finer
    keys = _Keys(*map(_stored, keys))
    return _in_order(keys.positions, _ranks_by_pairs(keys), count)


def _first(x: Value, count: Size, dim: int, descending: bool) -> tuple[Value, Value]:
    if x.ndim == 0:
        return x.copy(), full((), 0, torch.int64, x.device)
    dims = list(range(x.ndim))
    dims[dim], dims[-1] = dims[-1], dims[dim]
    rows, length = x.permute(dims), x.sizes[dim]
    if not (isinstance(length, int) and isinstance(count, int)):
        raise Unsupported("the length of its rows or the count is symbolic")
    if count == 0 or length == 1:
        return x.narrow(dim, 0, count).copy(), full(x.narrow(dim, 0, count).sizes, 0, torch.int64, x.device)
    if length > MAX_ROW:
        raise Unsupported("its rows are too long")
    positions = _first_positions(rows, count, descending)
    return _at(rows, positions).permute(dims), positions.permute(dims)


@lowers(aten.topk)
def topk(x: Value, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    return _first(x, k, dim, largest)


@lowers(aten.sort.default, aten.sort.stable)
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Value, Value]:
    return _first(x, x.sizes[dim] if x.ndim else 1, dim, descending)
