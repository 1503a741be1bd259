"""Proves that a mask which is built from positions and constants hides nothing, or hides just the future."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

from fusewright.ir.build import Value, rounded
from fusewright.ir.graph import Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Shape, Size, provably_le
from fusewright.lower.origins import aligned, fill_value, original, path

# What PyTorch adds to the scores that a bool mask hides, when it gives the mask to cuDNN.
CUDNN_HIDING_BIAS = -65504
# How many operands one proof may look at.
MAX_STEPS = 200


def lowest(dtype: torch.dtype) -> float:
    """The highest bias that counts as the lowest value. A mask may have been made in bfloat16, and widened."""
    return max(torch.finfo(dtype).min, torch.finfo(torch.bfloat16).min)


def selection(mask: Value, for_cudnn: bool = False) -> tuple[Value, float] | None:
    """For an additive mask that is 0 for some keys and hides the rest: which it keeps, and what it adds to the rest.

    Only minus infinity and a dtype's lowest value hide a key. Any other bias could be outweighed by a score.
    """
    if mask.node.op != "where" or (kept := aligned(mask, mask.node.args[0])) is None:
        return None
    shown, hidden = map(fill_value, mask.node.args[1:])
    if shown != 0 or hidden is None:
        return None
    is_lowest = hidden <= lowest(mask.dtype)
    was_bool = for_cudnn and rounded(hidden, mask.dtype) == rounded(CUDNN_HIDING_BIAS, mask.dtype)
    return (kept, hidden) if is_lowest or was_bool else None


def mask_kind(mask: Value, for_cudnn: bool = False) -> Literal["full", "causal"] | None:
    """For a bool or additive mask whose last dimensions are the queries and the keys."""
    mask = original(mask)
    if mask.dtype != torch.bool:
        if fill_value(mask) == 0:
            return "full"
        if (found := selection(mask, for_cudnn)) is None:
            return None
        mask = found[0]
    try:
        conditions = [f for f in _Prover().conditions(mask) if not provably_le(0, f.lowest(mask.sizes))]
    except _Unknown:
        return None
    causal = Linear(0, (*[0] * (mask.ndim - 2), 1, -1))
    if not conditions:
        return "full"
    return "causal" if all(f.plus(causal, -1).is_zero(mask.sizes) for f in conditions) else None


def gathered_view(x: Value) -> Value | None:
    """`x` as a view of its source, if it is a gather whose indices are linear in its positions and in range."""
    try:
        return aligned(x, _Prover().gathered(x.node))
    except _Unknown:
        return None


class _Unknown(Exception):
    pass


class Linear(NamedTuple):
    """`offset + sum(index * slope)`, over the indices of a tensor."""

    offset: Size
    slopes: Shape

    def plus(self, other: Linear, factor: Size = 1) -> Linear:
        slopes = tuple(a + b * factor for a, b in zip(self.slopes, other.slopes, strict=True))
        return Linear(self.offset + other.offset * factor, slopes)

    def times(self, factor: Size) -> Linear:
        return self.plus(self, factor - 1)

    def moved(self, distances: list[Size]) -> Size:
        return sum(distance * slope for distance, slope in zip(distances, self.slopes, strict=True))

    def is_zero(self, sizes: Shape) -> bool:
        return self.offset == 0 and all(slope == 0 or size == 1 for slope, size in zip(self.slopes, sizes, strict=True))

    def lowest(self, sizes: Shape) -> Size:
        if not all(provably_le(0, slope) or provably_le(slope, 0) for slope in self.slopes):
            raise _Unknown
        ends = [0 if provably_le(0, slope) else size - 1 for size, slope in zip(sizes, self.slopes, strict=True)]
        return self.offset + self.moved(ends)


def _constant(number: Size, sizes: Shape) -> Linear:
    return Linear(number, (0,) * len(sizes))


class _Prover:
    def __init__(self) -> None:
        self.steps = 0

    def conditions(self, x: View) -> list[Linear]:
        """Functions that are all at least 0 exactly where the bool `x` is true."""
        node = self.enter(x, torch.bool)
        found: list[Linear] | None = None
        match node.op:
            case "full":
                found = [_constant(int(bool(node.number)) - 1, node.layout.sizes)]
            case "cast" if node.args[0].dtype == torch.int64:
                found = [] if provably_le(1, self.integer(node.args[0]).lowest(node.layout.sizes)) else None
            case "cast" | "bitwise_and":
                found = [f for arg in node.args for f in self.conditions(arg)]
            case "where" if fill_value(node.args[2]) is False:
                found = [f for arg in node.args[:2] for f in self.conditions(arg)]
            case "gather":
                found = self.conditions(self.gathered(node))
            case "le" | "lt" | "eq" | "ne":
                found = _compared(node, self.integer(node.args[1]).plus(self.integer(node.args[0]), -1))
        if found is None:
            raise _Unknown
        return [_seen_by(x, f) for f in found]

    def integer(self, x: View) -> Linear:
        node = self.enter(x, torch.int64)
        sizes = node.layout.sizes
        match node.op:
            case "full":
                assert not isinstance(node.number, float)
                found = _constant(node.number, sizes)
            case "iota":
                found = Linear(0, (1,))
            case "cast" if node.args[0].dtype == torch.bool and self.never_holds(node.args[0]):
                found = _constant(0, sizes)
            case "cast":
                found = self.integer(node.args[0])
            case "add" | "sub":
                found = self.integer(node.args[0]).plus(self.integer(node.args[1]), 1 if node.op == "add" else -1)
            case "gather":
                found = self.integer(self.gathered(node))
            case "concat":
                found = self.joined(node)
            case "cumsum" if self.integer(node.args[0]).is_zero(sizes):
                found = _constant(0, sizes)
            case _:
                raise _Unknown
        return _seen_by(x, found)

    def enter(self, x: View, dtype: torch.dtype) -> Node:
        self.steps += 1
        if self.steps > MAX_STEPS or not x.dtype == x.node.dtype == dtype:
            raise _Unknown
        return x.node

    def gathered(self, node: Node) -> View:
        """A gather whose indices are linear, and in range, is a view."""
        source, *indices = node.args
        place = Linear(source.layout.offset, source.layout.strides)
        for index, dim in zip(map(self.integer, indices), node.indexing.dims, strict=True):
            low, high = index.lowest(source.sizes), -index.times(-1).lowest(source.sizes)
            if not (provably_le(0, low) and provably_le(high + 1, dim.size)):
                raise _Unknown
            place = place.plus(index, dim.stride)
        return View(source.node, Layout(source.sizes, place.slopes, place.offset), source.dtype)

    def joined(self, node: Node) -> Linear:
        """The function of the last piece, if the earlier pieces continue it."""
        whole = self.integer(node.args[-1])
        for piece in reversed(node.args[:-1]):
            whole = whole._replace(offset=whole.offset - piece.sizes[node.dim] * whole.slopes[node.dim])
            if not whole.plus(self.integer(piece), -1).is_zero(piece.sizes):
                raise _Unknown
        return whole

    def never_holds(self, x: View) -> bool:
        """As "a new sequence starts" does not, whose running count numbers the sequences."""
        return any(provably_le(1, f.times(-1).lowest(x.sizes)) for f in self.conditions(x))


def _compared(node: Node, excess: Linear) -> list[Linear] | None:
    """`excess` is the right operand less the left."""
    below = excess._replace(offset=excess.offset - 1)
    if node.op == "ne":
        return [below] if excess.is_zero(node.layout.sizes) else None
    return {"le": [excess], "lt": [below], "eq": [excess, excess.times(-1)]}[node.op]


def _seen_by(x: View, f: Linear) -> Linear:
    """A function of the indices of `x.node`, as one of the indices of `x`."""
    if all(slope == 0 for slope in f.slopes):
        return _constant(f.offset, x.sizes)
    if (found := path(x, x.node.layout.sizes)) is None:
        raise _Unknown
    first, moves = found
    return Linear(f.offset + f.moved(first), tuple(map(f.moved, moves)))
