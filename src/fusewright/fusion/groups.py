"""Finds the products in which an index chooses each row's matrix, as a router chooses a token's experts.

A scheduler for them first sorts the rows by that index. Each matrix is then read once, for all the rows that chose it.
"""

import torch

from fusewright.fusion.kernel import FOLDS, Affine, Kernel, Op
from fusewright.fusion.product import find_product, side_of
from fusewright.ir.product import MIN_GROUP_ELEMENTS, Groups, Product
from fusewright.ir.sizes import Size, hint
from fusewright.plan.assumptions import Assumptions, Refusal

# So few rows, with this many matrices for each, are one token's or hardly ever agree. Each takes its matrix alone.
MAX_LONE_ROWS, MIN_MATRICES_FOR_A_ROW = 12, 4
# What reports call a launch that only sorts the rows.
ROW_SORT = "row_sort"


def are_lone(rows: Size, count: Size, sizes: Assumptions) -> bool:
    return sizes.at_most(rows, MAX_LONE_ROWS) and sizes.at_most(MIN_MATRICES_FOR_A_ROW * rows, count)


def sorts_rows(planned: Product) -> bool:
    """Whether `find_groups` will take a node's product, at the hinted sizes."""
    rows = hint(planned.extent(planned.batch))
    count = hint(planned.groups.matrices) if planned.groups else 0
    return count > 0 and not are_lone(rows, count, Assumptions({}))


def find_groups(kernel: Kernel, sizes: Assumptions) -> Product | Refusal:
    """The product with the axes of the index as its rows, and with no batch."""
    if isinstance(plain := find_product(kernel), Refusal):
        return plain
    if kernel.find(*FOLDS) != kernel.find("matmul"):
        return Refusal("it has a reduction besides its products")
    outer = range(len(kernel.outer))
    for index in row_indices(kernel, plain.right.positions, frozenset(outer)):
        rows = tuple(sorted(kernel.axes[index]))
        columns = tuple(axis for axis in outer if axis not in rows)
        moving = (kernel.ops[at].place for at in kernel.needed(plain.right.positions, [index]))
        only_by_index = all(place.strides[axis] == 0 for place in moving if place for axis in rows)
        if columns and only_by_index and plain.left.axes.isdisjoint(columns):
            count = kernel.ops[index].attr.size
            found = plain._replace(batch=(), rows=rows, columns=columns, groups=Groups(count, index))
            if are_lone(found.m, count, sizes) or not sizes.at_most(MIN_GROUP_ELEMENTS, found.n * found.k):
                return Refusal("it has too few rows, or too small matrices, to sort the rows")
            return found
    return Refusal("no index chooses a matrix for each row")


def choosing_index(kernel: Kernel, load: int) -> int | None:
    """The index that chooses the matrix of a product's load, whether or not the rows are sorted by it."""
    op, outer = kernel.ops[load], frozenset(range(len(kernel.outer)))
    if op.kind != "load" or len(op.args) != 1 or not kernel.find("matmul") or not kernel.is_inner(load):
        return None
    axes = kernel.axes[op.args[0]]
    return op.args[0] if axes <= outer and all(op.attr.place.strides[axis] == 0 for axis in axes) else None


def row_indices(kernel: Kernel, operands: tuple[int, ...], rows: frozenset[int]) -> list[int]:
    """The indices that the operands are loaded through, and that change only from one row to another."""
    ops = kernel.ops
    found = [
        at
        for at in kernel.needed(operands)
        if ops[at].kind == "checked" and ops[at].mask is None and kernel.axes[at] and kernel.axes[at] <= rows
    ]
    used = {arg for at in kernel.needed(operands, found) for arg in ops[at].args}
    return [at for at in found if at in used]


def with_indices_as_axes(kernel: Kernel, found: Product, indices: list[int]) -> tuple[Kernel, Product]:
    """Each index becomes the coordinate along a new leading axis, so that nothing has to load it again.

    The new axes have the extent 1, since only the scheduler sets their coordinates.
    """
    count = len(indices)

    def rewritten(position: int, op: Op) -> Op:
        if position in indices:
            strides = [int(index == position) for index in indices] + [0] * len(kernel.extents)
            return Op("position", torch.int64, (), Affine(0, tuple(strides)))
        if op.place is None:
            return op
        return op.at(Affine(op.place.offset, (0,) * count + op.place.strides))

    ops = tuple(rewritten(position, op) for position, op in enumerate(kernel.ops))
    wider = Kernel((1,) * count + kernel.outer, kernel.inner, kernel.buffers, ops, kernel.sources)
    rows, columns, depth = (tuple(axis + count for axis in axes) for axes in (found.rows, found.columns, found.depth))
    left, right = side_of(wider, found.left.positions), side_of(wider, found.right.positions)
    return wider, Product(wider.extents, (), rows, columns, depth, left, right, found.groups)
