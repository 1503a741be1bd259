"""Finds the two operands of a tiled product as matrices, and how each gets to shared memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fusewright.devices.cuda.products.windows import Windows, find_windows
from fusewright.fusion.geometry import TensorMap
from fusewright.fusion.kernel import Kernel, Op
from fusewright.ir.product import Product
from fusewright.ir.sizes import Size, hint, product, provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

# A stage holds this much of the sum, as in tiled.cuh.
DEPTH = 64
# A batch of matrices with so few lines, such as the rows of a strided convolution, would leave many tiles half empty.
MAX_SHORT_MATRIX = 256


class Axes(NamedTuple):
    """The kernel's outer axes by what they are to the product, each from the slowest to the fastest."""

    batch: list[int]
    rows: list[int]
    columns: list[int]


class Matrix(NamedTuple):
    """An operand, as lines of elements that run along K."""

    op: Op
    lines: Size
    length: Size
    batches: Size
    stride: Size
    element_stride: Size
    batch_stride: Size
    windows: Windows | None = None  # if it is not at even steps, and so has no strides


class Operands(NamedTuple):
    axes: Axes
    a: Matrix
    bs: list[Matrix]  # one for each product; they differ only in where they start


def in_memory(kernel: Kernel, found: Product) -> Operands | Refusal:
    left, *rights = (kernel.ops[at] for at in (*dict.fromkeys(found.left.positions), *found.right.positions))
    if any(op.kind != "load" or op.operands for op in (left, *rights)):
        return Refusal("the operands are not plain loads")
    if len(rights) != len(found.right.positions) or len({(op.dtype, op.attr.place.strides) for op in rights}) > 1:
        return Refusal("its two products do not share their rows, or have weights of different layouts")
    rows, columns = _merging(kernel, left, found.rows), _merging(kernel, rights[0], found.columns)
    others = [axis for axis in range(len(kernel.outer)) if axis not in rows + columns]
    axes = Axes(_by_stride(left, _by_stride(rights[0], others)), rows, columns)
    a, b = (_matrix(kernel, op, axes.batch, lines, found.depth) for op, lines in ((left, rows), (rights[0], columns)))
    if a is None or b is None:
        return Refusal("an operand is not a batch of matrices")
    return Operands(axes, a, [b._replace(op=op) for op in rights])


def convolved(kernel: Kernel, found: Product, sizes: Assumptions) -> Operands | None:
    """If one operand is best copied as windows, and the copy engine can read the other."""
    for turned in (found, found.transposed()) if found.extent(found.batch) == 1 else ():
        image, weight = (kernel.ops[side.positions[0]] for side in (turned.left, turned.right))
        if image.kind == "load" and _merges(kernel, image, found.depth):
            merging = _merging(kernel, image, turned.rows)
            if len(merging) == len(turned.rows) or not provably_le(found.extent(merging), MAX_SHORT_MATRIX):
                continue
        if weight.kind != "load" or weight.operands or not (windows := find_windows(kernel, image, sizes)):
            continue
        rows, columns = list(turned.rows), _by_stride(weight, turned.columns)
        a = Matrix(windows.load, turned.m, turned.k, 1, 0, 1, 0, windows)
        if (b := _matrix(kernel, weight, (), columns, found.depth)) and can_be_mapped(kernel, sizes, b):
            if turned is not found:
                rows, columns, a, b = columns, rows, b, a
            return Operands(Axes(list(found.batch), rows, columns), a, [b])
    return None


def _by_stride(op: Op, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(hint(op.attr.place.strides[axis])))


def _merges(kernel: Kernel, op: Op, axes: Sequence[int]) -> bool:
    strides = op.attr.place.strides
    return all(strides[slow] == strides[fast] * kernel.extents[fast] for slow, fast in pairwise(axes))


def _merging(kernel: Kernel, op: Op, own: Sequence[int]) -> list[int]:
    """As many as possible of an operand's own axes, such that it steps through them as one."""
    axes = _by_stride(op, own)
    return next(axes[start:] for start in range(len(axes) + 1) if _merges(kernel, op, axes[start:]))


def _matrix(kernel: Kernel, op: Op, batch: Sequence[int], lines: Sequence[int], run: Sequence[int]) -> Matrix | None:
    groups = (lines, run, batch)
    if not all(_merges(kernel, op, axes) for axes in groups):
        return None
    count, length, batches = (product(kernel.extents[axis] for axis in axes) for axes in groups)
    stride, step, batch_stride = (op.attr.place.strides[axes[-1]] if axes else 0 for axes in groups)
    return Matrix(op, count, length, batches, stride, step, batch_stride)


def _map(kernel: Kernel, sizes: Assumptions, matrix: Matrix, box: tuple[int, int]) -> TensorMap | None:
    """None if the copy engine cannot address the matrix."""
    access, strides = matrix.op.attr, (matrix.stride, matrix.batch_stride)
    if matrix.element_stride != 1 or not kernel.buffers[access.buffer].aligned:
        return None
    if not sizes.divides(8, access.place.offset, *strides):
        return None
    if not all(sizes.at_most(1, size) for size in (matrix.length, matrix.lines, matrix.stride)):
        return None
    if matrix.batch_stride != 0 and not sizes.at_most(1, matrix.batch_stride):
        return None
    batches, step = (1, matrix.stride) if matrix.batch_stride == 0 else (matrix.batches, matrix.batch_stride)
    shape = (matrix.length, matrix.lines, batches, matrix.stride, step)
    return TensorMap(access.buffer, access.place.offset, *shape, *box, 1)


def feed_of(kernel: Kernel, sizes: Assumptions, side: Matrix, lines: int, blocks: int) -> tuple[str, TensorMap | None]:
    if side.windows:
        return "windows", None
    if along := _map(kernel, sizes, side, (DEPTH, lines // blocks)):
        return "along", along
    turned = side._replace(lines=side.length, length=side.lines, stride=side.element_stride, element_stride=side.stride)
    across = _map(kernel, sizes, turned, (64, DEPTH // blocks))
    return "across" if across else "gathered", across


def can_be_mapped(kernel: Kernel, sizes: Assumptions, side: Matrix) -> bool:
    """Whether the copy engine can read it. The answer is the same for tiles of any size."""
    return feed_of(kernel, sizes, side, 64, 1)[1] is not None
