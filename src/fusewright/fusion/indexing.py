"""Affine indices over a segment's axes, and their way through views.

A view that splits a producer's dimensions needs no arithmetic. One that merges them would need a division; instead
the segment's axis is split in two, so that indices stay affine.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size, divide, hint, long_division, provably_le

_serials = itertools.count()


class Axis:
    __slots__ = ("extent", "may_split", "parts", "serial")

    def __init__(self, extent: Size) -> None:
        self.extent, self.serial = extent, next(_serials)
        self.parts: tuple[Axis, Axis] | None = None  # slow and fast, once it is split
        self.may_split = True


def leaves_of(axes: Iterable[Axis]) -> list[Axis]:
    return [leaf for axis in axes for leaf in (leaves_of(axis.parts) if axis.parts else (axis,))]


class Index(NamedTuple):
    """`offset + sum(axis * scale)`. Compare two only when both are `current`."""

    offset: Size = 0
    terms: tuple[tuple[Axis, Size], ...] = ()

    def current(self) -> Index:
        """In terms of axes that have not been split."""
        for axis, _ in self.terms:
            if axis.parts:
                return combine(0, [(self, 1)])
        return self

    def extremes(self) -> tuple[Size, Size] | None:
        low = high = self.offset
        for axis, scale in self.terms:
            if provably_le(0, scale):
                high += (axis.extent - 1) * scale
            elif provably_le(scale, 0):
                low += (axis.extent - 1) * scale
            else:
                return None
        return low, high

    def lies_within(self, bound: Size) -> bool:
        ends = self.extremes()
        return ends is not None and provably_le(0, ends[0]) and provably_le(ends[1] + 1, bound)

    def lies_outside(self, bound: Size) -> bool:
        ends = self.extremes()
        return ends is not None and (provably_le(ends[1], -1) or provably_le(bound, ends[0]))


ZERO = Index()
Point: TypeAlias = tuple[Index, ...]  # one index for each dimension of a tensor


def combine(offset: Size, scaled: Iterable[tuple[Index, Size]]) -> Index:
    terms: dict[Axis, Size] = {}
    for index, factor in scaled:
        offset += index.offset * factor
        pending = [(axis, scale * factor) for axis, scale in index.terms]
        for axis, scale in pending:
            if axis.parts:
                pending += [(axis.parts[0], scale * axis.parts[1].extent), (axis.parts[1], scale)]
            else:
                terms[axis] = terms.get(axis, 0) + scale
    return Index(offset, tuple(sorted((t for t in terms.items() if t[1] != 0), key=lambda term: term[0].serial)))


def address(layout: Layout, point: Point) -> Index:
    steps = zip(point, layout.sizes, layout.strides, strict=True)
    return combine(layout.offset, [(index, stride) for index, size, stride in steps if size != 1])


def flattened(axes: Sequence[Axis]) -> Index:
    strides = Layout.dense([axis.extent for axis in axes]).strides
    return combine(0, [(Index(0, ((axis, 1),)), stride) for axis, stride in zip(axes, strides, strict=True)])


def axes_in(point: Point) -> set[Axis]:
    return {axis for index in point for axis, _ in index.current().terms}


def covers(point: Point, sizes: Sequence[Size], axes: Sequence[Axis]) -> bool:
    """Whether, as `axes` run, `point` visits each element of a tensor of `sizes` exactly once."""
    used: list[Axis] = []
    for index, size in zip(point, sizes, strict=True):
        step: Size = 1
        for axis, scale in sorted(index.current().terms, key=lambda term: (hint(term[1]), hint(term[0].extent))):
            if scale != step:
                return False
            used.append(axis)
            step = step * axis.extent
        if index.offset != 0 or step != size:
            return False
    return len(used) == len(axes) and set(used) == set(axes)


def unflatten(index: Index, sizes: Sequence[Size]) -> list[Index] | None:
    """The digits of `index` over `sizes`, if splitting axes makes them affine. The first may be out of range."""
    digits = []
    for size in reversed(sizes[1:]):
        high: list[tuple[Index, Size]] = []
        low: list[tuple[Index, Size]] = []
        for axis, scale in index.current().terms:
            if (multiple := divide(scale, size)) is not None:
                high.append((Index(0, ((axis, 1),)), multiple))
            elif (room := divide(size, scale)) is None or provably_le(axis.extent, room):
                low.append((Index(0, ((axis, 1),)), scale))
            elif axis.may_split and provably_le(0, room) and (rounds := divide(axis.extent, room)) is not None:
                axis.parts = slow, fast = Axis(rounds), Axis(room)
                high.append((Index(0, ((slow, 1),)), 1))
                low.append((Index(0, ((fast, 1),)), scale))
            else:
                return None
        high_offset, low_offset = long_division(index.offset, size)
        index, digit = combine(high_offset, high), combine(low_offset, low)
        if not digit.lies_within(size):
            return None
        digits.append(digit)
    return [index, *reversed(digits)]


class _Factor(NamedTuple):
    """A factor of one of a view's dimensions, and how far one step along it moves in each of the producer's."""

    extent: Size
    moves: dict[int, Size]


def _digits(distance: Size, dims: Sequence[int], layout: Layout) -> dict[int, Size]:
    sign = -1 if distance != 0 and provably_le(distance, 0) else 1
    found, rest = {}, distance * sign
    for dim in dims:
        digit, rest = long_division(rest, layout.strides[dim])
        if digit != 0:
            found[dim] = digit * sign
    return found


@lru_cache(maxsize=1 << 12)
def _view_map(view: Layout, producer: Layout) -> tuple[dict[int, Size], list[list[_Factor]]] | None:
    """Where the view starts in the producer, and the factors of each of its dimensions, slowest first."""
    if not producer.is_dense or 0 in view.sizes:
        return None
    dims = [dim for dim in producer.order if producer.sizes[dim] != 1]
    start, factored = _digits(view.offset, dims, producer), []
    for size, stride in zip(view.sizes, view.strides, strict=True):
        factors: list[_Factor] = []
        while size != 1 and (moves := _digits(stride, dims, producer)):
            dim, step = next(iter(moves.items()))
            room = divide(producer.sizes[dim], step) if len(moves) == 1 and dim != dims[0] else None
            if room is None or not provably_le(0, room) or provably_le(size, room) or divide(size, room) is None:
                room = size
            factors.insert(0, _Factor(room, moves))
            size, stride = size // room, stride * room
        factored.append(factors)
    for dim in dims:
        terms = [(Axis(factor.extent), factor.moves.get(dim, 0)) for factors in factored for factor in factors]
        # With all the faster digits in range, the slowest is too: the view lies within the buffer.
        if dim != dims[0] and not Index(start.get(dim, 0), tuple(terms)).lies_within(producer.sizes[dim]):
            return None
    return start, factored


def locate(view: Layout, producer: Layout, point: Point) -> Point | None:
    """The producer's element that a view has at `point`, or None if that is not affine."""
    if view == producer:
        return tuple([ZERO if size == 1 else index.current() for index, size in zip(point, view.sizes, strict=True)])
    if (found := _view_map(view, producer)) is None:
        return None
    start, factored = found
    moved: list[list[tuple[Index, Size]]] = [[] for _ in producer.sizes]
    for index, factors in zip(point, factored, strict=True):
        if (digits := unflatten(index, [factor.extent for factor in factors])) is None:
            return None
        for digit, factor in zip(digits, factors, strict=False):
            for dim, step in factor.moves.items():
                moved[dim].append((digit, step))
    return tuple([combine(start.get(dim, 0), scaled) for dim, scaled in enumerate(moved)])
