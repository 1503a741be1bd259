"""A kernel in the making: a box of axes, and the nodes evaluated in it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fusewright.fusion.indexing import (
    ZERO,
    Axis,
    Index,
    Point,
    axes_in,
    combine,
    covers,
    flattened,
    leaves_of,
    unflatten,
)
from fusewright.ir.attention import ATTENTIONS
from fusewright.ir.graph import Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import REDUCTIONS, SCANS
from fusewright.ir.sizes import Size, hint, product

# All of these must hold: 0 <= index < bound.
Mask: TypeAlias = tuple[tuple[Index, Size], ...]
# A matmul node and which of its operands is being computed.
Prologue: TypeAlias = tuple[Node, int] | None


def is_fold(node: Node) -> bool:
    """Whether the node runs over inner axes."""
    return node.op in REDUCTIONS or node.op in SCANS or node.op == "matmul"


def domain(node: Node) -> Layout:
    """The elements that a node stores."""
    return node.args[0].layout if node.op == "scatter" else node.layout


@dataclass(eq=False, slots=True)
class Use:
    """One operand at one point. It is loaded unless its node comes to be evaluated in the same segment."""

    segment: Segment
    view: View
    point: Point | None  # None if the buffer itself is needed, as by a fallback
    mask: Mask = ()
    prologue: Prologue = None
    computed_by: Member | None = None


class Place(NamedTuple):
    """Where a node could be evaluated."""

    segment: Segment
    point: Point
    mask: Mask = ()
    prologue: Prologue = None

    def runs_along(self, node: Node) -> bool:
        """Whether the segment's fastest axis moves along the node's fastest dimension."""
        fastest = [dim for dim in node.layout.order if node.layout.sizes[dim] != 1][-1:]
        return self.segment.outer[-1] in axes_in(tuple(self.point[dim] for dim in fastest))


@dataclass(eq=False, slots=True)
class Member:
    node: Node
    point: Point
    mask: Mask
    operands: list[Use] = field(default_factory=list)
    stored: bool = False


class Segment:
    """Segments run in the order of their positions. One around a call takes in no other node."""

    def __init__(self, root: Node, position: int) -> None:
        self.root, self.position = root, position
        self.members: list[Member] = []  # consumers first
        self.axes: list[Axis] = []
        self.folded: list[Axis] = []  # the inner axes
        self.products: list[Member] = []
        self.accumulates = self.scans = False
        # Some point loads an element and overwrites it. New inner axes would make other threads load it too.
        self.sealed = False
        self.stores = 0
        # If the segment is an attention and its epilogue: the attention's dimension that each axis runs along.
        self.attention_dims: dict[Axis, int] | None = None

    def root_point(self) -> Point:
        """Give the segment one axis for each of its root's dimensions."""
        layout = domain(self.root)
        axes = {dim: Axis(layout.sizes[dim]) for dim in layout.order if layout.sizes[dim] != 1}
        self.axes = list(axes.values())
        return tuple(Index(0, ((axes[dim], 1),)) if dim in axes else ZERO for dim in range(len(layout.sizes)))

    @property
    def has_product(self) -> bool:
        return bool(self.products)

    @property
    def isolated(self) -> bool:
        return self.has_product and self.products[0].node.isolated

    @property
    def awaited_partner(self) -> Node | None:
        return self.products[0].node.partner if len(self.products) == 1 else None

    @property
    def inner(self) -> list[Axis]:
        return leaves_of(self.folded)

    @property
    def outer(self) -> list[Axis]:
        inner = self.inner
        return [axis for axis in leaves_of(self.axes) if axis not in inner]

    @property
    def points(self) -> int:
        return hint(product(axis.extent for axis in self.axes))

    def inner_axes_for(self, fold: Node, place: Place) -> list[Axis] | None:
        """The axes over which `fold` would run if it were evaluated at `place`, or None if it cannot be."""
        if self.attention_dims is not None:
            return None
        if self.scans or fold.op in SCANS:
            return None if self.folded else self._scanned_axes(fold, place)
        sizes = _folded_sizes(fold)
        kept = axes_in(place.point)
        others = [axis for axis in self.outer if axis not in kept]
        if place.mask or not kept.isdisjoint(self.inner):
            return None
        if self.folded:
            if fold.op == "matmul":
                fits = self.has_product and not others and not place.prologue
            else:  # only a product's prologue, such as a norm, is worth folding again for every block of outputs
                fits = bool(place.prologue) if self.has_product else not others
            axes = self.inner if fits else None
        elif others:
            axes = None if fold.op == "matmul" or self.accumulates else others
        else:
            return None if self.sealed or self.accumulates else [Axis(size) for size in sizes.values()]
        if axes is None or product(axis.extent for axis in axes) != product(sizes.values()):
            return None
        return axes if unflatten(flattened(axes), list(sizes.values())) is not None else None

    def _scanned_axes(self, scan: Node, place: Place) -> list[Axis] | None:
        """A scan needs the segment to visit each of its elements once, and in rising order."""
        indexed = self.root.op == "scatter" and self.root.indexing.dims
        if place.mask or indexed or not covers(place.point, scan.layout.sizes, self.outer):
            return None
        terms = place.point[scan.dims[0]].current().terms
        return [axis for axis, _ in sorted(terms, key=lambda term: (hint(term[1]), hint(term[0].extent)))][::-1]

    def dims_for_attention(self, point: Point) -> dict[Axis, int] | None:
        """The `attention_dims`, if the segment can be the epilogue of an attention that it reads at `point`."""
        indexing = self.root.indexing if self.root.op == "scatter" else None
        if self.folded or self.accumulates or self.attention_dims is not None:
            return None
        if indexing and indexing.dims and not indexing.skips:  # of several writes to one element, the last must win
            return None
        indices = [index.current() for index in point]
        if any(index.offset != 0 or [scale for _, scale in index.terms] not in ([], [1]) for index in indices):
            return None
        return {axis: dim for dim, index in enumerate(indices) for axis, _ in index.terms}

    def add(self, node: Node, place: Place) -> Member:
        """Evaluate `node` at `place`. The caller has checked that it can be."""
        member = Member(node, place.point, place.mask)
        self.members.append(member)
        point, mask, prologue = place.point, place.mask, place.prologue
        if is_fold(node):
            point = self._fold_point(node, place)
            if node.op == "matmul":
                self.products.append(member)
        elif node.op == "scatter" and node.indexing.fold:
            self.accumulates = True
        start: Size = 0
        for position, arg in enumerate(node.args):
            use = Use(self, arg, point, mask, (node, position) if node.op == "matmul" else prologue)
            if node.op == "concat":
                size = arg.sizes[node.dim]
                index = combine(-start, [(point[node.dim], 1)])
                start += size
                if index.lies_outside(size):
                    continue
                use.point = (*point[: node.dim], index, *point[node.dim + 1 :])
                use.mask = mask if index.lies_within(size) else (*mask, (index, size))
            elif node.op in ATTENTIONS or (node.op in ("gather", "scatter") and position == 0):
                use.point = None
            member.operands.append(use)
        return member

    def _fold_point(self, fold: Node, place: Place) -> Point:
        axes, sizes = self.inner_axes_for(fold, place), _folded_sizes(fold)
        assert axes is not None
        if fold.op in SCANS:
            self.folded, self.scans = axes, True
            return place.point
        if not self.folded:
            self.axes += [axis for axis in axes if axis not in leaves_of(self.axes) and not axis.parts]
            self.folded = axes
        digits = dict(zip(sizes, unflatten(flattened(axes), list(sizes.values())) or (), strict=True))
        return tuple(digits.get(dim, index) for dim, index in enumerate(place.point))


def _folded_sizes(fold: Node) -> dict[int, Size]:
    """By dimension, from the slowest in memory to the fastest."""
    layout = fold.args[0].layout
    return {dim: layout.sizes[dim] for dim in layout.order if dim in fold.dims}
