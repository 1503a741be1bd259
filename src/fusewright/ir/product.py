"""The one description of a matrix product. Planning makes it from a node, and schedulers from a fused kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from fusewright.ir.graph import Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, FLOAT8S, INTEGERS, WINDOWS
from fusewright.ir.sizes import Shape, Size, hint, product

# How many nodes to look through for the gather that an operand comes from.
MAX_SEARCHED = 64
# Sorting a row costs more than reading a smaller matrix again.
MIN_GROUP_ELEMENTS = 64
# The templates for quantized weights need the sum and its groups to be whole runs of this many elements.
RUN = 32


class Read(NamedTuple):
    """A load from which an operand is computed."""

    position: int  # among the kernel's ops, or among the node's operands
    dtype: torch.dtype  # as it is stored
    offset: Size
    strides: Shape  # along each axis of the product
    axes: frozenset[int]  # along which it gives another element, through a stride or through a loaded index


class Coding(NamedTuple):
    """How a quantized operand is stored. An element is `(value + offset - zero) * scale`, where a code gives the value.

    The codes lie side by side along the sum. The zero and the scale may be any function of the line and the group.
    """

    kind: Literal["integer", "e4m3", "table"]  # the code is its value, or is a float8, or picks one of 16 values
    bits: int  # 4 or 8
    signed: bool
    offset: int
    order: tuple[int, ...]  # for each code of a 32-bit word, from the lowest bits on, which of its elements that is
    group: int | None  # how many neighbours along the sum share a zero and a scale, or None if all do


class Side(NamedTuple):
    """The left or the right operands. Products that share a kernel, such as a gate's and an up's, have one each."""

    positions: tuple[int, ...]  # among the kernel's ops, or among the node's operands
    dtypes: frozenset[torch.dtype]  # as they are multiplied
    axes: frozenset[int]  # along which they vary
    reads: tuple[Read, ...]
    computed: bool  # false if each is multiplied just as it is stored
    code_bits: int | None = None  # for planning: what an element takes in memory, if it seems to be quantized
    windows: bool = False  # for planning: whether its lines are the windows of a convolution


class Groups(NamedTuple):
    """At each point of the batch, a loaded index chooses the right operand among so many matrices, such as experts."""

    matrices: Size
    position: int  # of the index among the kernel's ops, or of the operand among the node's


class Product(NamedTuple):
    """A box of axes, sorted by the part that they play. The left side is the one with fewer lines."""

    extents: Shape
    batch: tuple[int, ...]  # both sides vary along these, or neither does
    rows: tuple[int, ...]  # only the left side varies along these
    columns: tuple[int, ...]  # and only the right side along these
    depth: tuple[int, ...]  # these are summed over
    left: Side
    right: Side
    groups: Groups | None = None

    @staticmethod
    def between(extents: Shape, depth: Iterable[int], left: Side, right: Side) -> Product:
        depth = tuple(depth)
        outer = [axis for axis in range(len(extents)) if axis not in depth]
        rows = tuple(axis for axis in outer if axis in left.axes and axis not in right.axes)
        columns = tuple(axis for axis in outer if axis in right.axes and axis not in left.axes)
        batch = tuple(axis for axis in outer if axis not in rows + columns)
        return Product(extents, batch, rows, columns, depth, left, right)

    @staticmethod
    def of(node: Node) -> Product:
        """A `matmul` node, as the library would see it: each operand is one tensor in memory."""
        sides = []
        for position, (operand, (sizes, strides, offset), dtype) in enumerate(node.args):
            axes = frozenset(axis for axis, size in enumerate(sizes) if size != 1 and strides[axis] != 0)
            read = Read(position, dtype, offset, strides, axes)
            computed = operand.op in ELEMENTWISE or operand.op in ("gather", "concat")
            bits, windows = _code_bits(node.args[position]), bool(windows_of(operand))
            sides.append(Side((position,), frozenset([dtype]), axes, (read,), computed, bits, windows))
        found = Product.between(node.args[0].sizes, node.dims, *sides).oriented(lambda a, b: hint(a) <= hint(b))
        (position,) = found.right.positions
        is_small = hint(found.n) * hint(found.k) < MIN_GROUP_ELEMENTS
        if found.rows or not found.batch or is_small or node.dtype != torch.float32:
            return found
        count = _matrices_to_choose_from(node.args[position].node)
        return found if count is None else found._replace(groups=Groups(count, position))

    def oriented(self, at_most: Callable[[Size, Size], bool]) -> Product:
        return self if not self.rows or (self.columns and at_most(self.m, self.n)) else self.transposed()

    def transposed(self) -> Product:
        return self._replace(rows=self.columns, columns=self.rows, left=self.right, right=self.left)

    def extent(self, axes: Iterable[int]) -> Size:
        return product(self.extents[axis] for axis in axes)

    @property
    def m(self) -> Size:
        return self.extent(self.rows)

    @property
    def n(self) -> Size:
        return self.extent(self.columns)

    @property
    def k(self) -> Size:
        return self.extent(self.depth)

    def side(self, position: int) -> Side:
        return self.left if position in self.left.positions else self.right

    @property
    def is_quantized(self) -> bool:
        """Whether the right side seems to be codes that lie along the sum, which a template can unpack in registers."""
        return self.right.code_bits is not None and self.right.reads[0].strides[-1] == 1 and hint(self.k) % RUN == 0

    def lines(self, position: int) -> tuple[Size, Size]:
        """How many lines of the operand at this position meet one line of the other, and the other way round."""
        return (self.m, self.n) if position in self.left.positions else (self.n, self.m)

    def streams(self, side: Side, axes: Iterable[int] = ()) -> list[Read]:
        """The reads that give a side a new element at each step along `axes` and along the sum."""
        return [read for read in side.reads if read.axes >= {*axes, *self.depth}]


def windows_of(operand: Node) -> list[Node]:
    """If the operand is a convolution's windows: it, the nodes that pad the image with zeros, and last the image."""
    if operand.op != "cast" or operand.attr != WINDOWS:
        return []
    nodes = [operand, operand.args[0].node]
    while (padded := nodes[-1]).op == "concat" and padded.dim != padded.layout.order[-1]:
        image, *others = sorted(padded.args, key=lambda piece: piece.node.op == "full")
        is_padding = all(piece.node.op == "full" and piece.node.number == 0 for piece in others)
        if not is_padding or image.layout.order != padded.layout.order or not image.layout.is_dense:
            break
        nodes.append(image.node)
    return nodes


def _matrices_to_choose_from(operand: Node) -> Size | None:
    """How many there are, if the operand is computed element by element from matrices that one index gathers."""
    pending = [operand]
    for node in pending:
        if node.op == "gather" and len(node.args) == 2:
            sizes, strides, _ = node.args[1].layout
            if sum(size != 1 and stride == 0 for size, stride in zip(sizes, strides, strict=True)) >= 2:
                return node.indexing.dims[0].size
        if (node.op in ELEMENTWISE or node.op in ("gather", "concat")) and len(pending) < MAX_SEARCHED:
            pending += [arg.node for arg in node.args if arg.node not in pending]
    return None


def _code_bits(operand: View) -> int | None:
    """The bits for each element in the largest tensor that the operand is computed from, if that may hold codes."""
    nodes, sources = [operand.node], list[View]()
    for node in nodes:
        if len(nodes) > MAX_SEARCHED or node.op not in (*ELEMENTWISE, "concat", "gather"):
            return None
        for arg in node.args:
            if node.op == "gather" and arg is node.args[0]:  # a choice of experts, or a table that codes index
                sources += [node.whole] * (node.dtype in (*INTEGERS, *FLOAT8S))
            elif arg.node.op not in (*ELEMENTWISE, "concat", "gather") or _elements(arg) * 8 < _elements(operand):
                sources.append(arg)
            elif arg.node not in nodes:
                nodes.append(arg.node)
    codes = max(sources, key=_elements, default=None)
    if codes is None or codes.dtype not in (*INTEGERS, *FLOAT8S):
        return None
    return next((n for n in (4, 8) if 8 * codes.dtype.itemsize * _elements(codes) == n * _elements(operand)), None)


def _elements(view: View) -> int:
    return _distinct_elements(view.layout)


@lru_cache(1 << 10)
def _distinct_elements(layout: Layout) -> int:
    return hint(product(size for size, stride in zip(*layout[:2], strict=True) if stride != 0))
