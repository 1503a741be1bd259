"""Products of a few rows and a large matrix, which is read once.

A thread first computes the rows, with any folds that they need, into its workspace. Then, for each tile of columns,
`product.h` multiplies, and the epilogue runs over the tile's results.
"""

from collections.abc import Sequence

import torch

from fusewright.devices.cpu.folding import fold_operands, inner_axes
from fusewright.devices.cpu.function import MAX_LANES, Function, cost, inputs, padded, serial_axes
from fusewright.devices.cpu.row import Passes
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.product import find_product
from fusewright.fusion.scheduler import Launch
from fusewright.ir.product import Product
from fusewright.ir.sizes import Size, ceil_div, minimum, product
from fusewright.plan.assumptions import Assumptions, Refusal

# With more rows a product is bound by arithmetic, and blocked kernels win.
MAX_ROWS = 16
# The rows multiplied at once. Their sums fill most of 16 registers.
MAX_ROW_BLOCK = 4
# The columns of a tile: enough that memory is read in long runs in either layout.
TILE = 4096


def row_block(rows: Size) -> int:
    """Blocks as even as can be, since the last one is multiplied whole."""
    return -(-rows // -(-rows // MAX_ROW_BLOCK)) if isinstance(rows, int) and rows else MAX_ROW_BLOCK


def define_matrix(
    f: Function, name: str, position: int, column: int, k: int, lanes: int, segments: Sequence[int] = ()
) -> None:
    """Defines the function through which `product.h` reads a matrix."""
    head = f"auto {name} = [&](i64 i{column}, i64 segment, i64 i{k}, auto live) FW_LAMBDA"
    across = k if lanes == column else column
    with f.along(lanes), f.block(head, [column, k, *segments], ";"):
        rest = "segment"
        for axis in reversed(segments):
            f.out.line(f"const i64 i{axis} = {rest}{'' if axis == segments[0] else f' % {f.extent(axis)}'};")
            rest += f" / {f.extent(axis)}"
        f.hoist([position])
        for op in (f.kernel.ops[p] for p in f.kernel.needed([position])):
            if op.kind == "load" and op.attr.place.strides[lanes] == 1 and op.attr.place.strides[across] != 0:
                f.out.line(f"fw::stream({f.address(op, op.args)[0]});")
        f.out.line(f"return {f.vector(position)};")


def small_product(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if isinstance(found := find_product(kernel, sizes), Refusal):
        return found
    return why_not_few_rows(kernel, found) or FewRows(kernel, found, sizes).launch()


def why_not_few_rows(kernel: Kernel, found: Product, scales: Sequence[int] = ()) -> Refusal | None:
    """`scales` are further ops that are computed with the matrix."""
    plain = [fold for folds in kernel.rounds[:-1] for fold in folds]
    if kernel.rounds[-1] != kernel.find("matmul") or inputs(kernel, found.right.positions, plain):
        return Refusal("a reduction comes after the products, or is needed for the matrix")
    if not set(serial_axes(kernel)) <= set(found.rows):
        return Refusal("indexed stores must keep their order, and one thread walks only the rows")
    if may_fail(kernel, [*found.right.positions, *scales], found):
        return Refusal("computing the matrix may fail")
    return None


def factors(kernel: Kernel, found: Product) -> dict[int, tuple[int, int]]:
    """For each `matmul` op, its left and its right operand."""
    pairs = zip(found.left.positions, found.right.positions, strict=True)
    return dict(zip(kernel.find("matmul"), pairs, strict=True))


def may_fail(kernel: Kernel, operands: Sequence[int], found: Product) -> bool:
    """Whether an op can fail inside the function that gives an operand, which has no way to say so."""
    inside = (kernel.ops[p] for p in kernel.needed(operands) if not kernel.axes[p] <= set(found.batch))
    return any(op.kind in ("checked", "quotient", "rest") for op in inside)


def streams(kernel: Kernel, operands: Sequence[int], axis: int) -> int:
    """How much of the operands' loads is contiguous along an axis. One that repeats, as a scale does, counts less."""
    places = [op.attr.place.strides for p in kernel.needed(operands) if (op := kernel.ops[p]).kind == "load"]
    return sum(sum(stride != 0 for stride in strides) ** 2 for strides in places if strides[axis] == 1)


class FewRows:
    def __init__(self, kernel: Kernel, roles: Product, sizes: Assumptions) -> None:
        self.kernel, self.roles, self.sizes = kernel, roles, sizes
        self.factors, self.matrices = factors(kernel, roles), roles.right.positions
        along = [streams(kernel, self.matrices, axis) for axis in range(len(kernel.extents))]
        self.k = max(inner_axes(kernel), key=lambda axis: (along[axis], axis))
        self.column = max(roles.columns, key=lambda axis: (along[axis], axis))
        self.lanes = self.column if along[self.column] > along[self.k] else self.k
        self.segments = [axis for axis in inner_axes(kernel) if axis != self.k]
        self.segment_count = product(kernel.extents[axis] for axis in self.segments)
        self.row_count = product(kernel.outer[axis] for axis in roles.rows)
        self.statistics = inputs(kernel, kernel.stores, [fold for folds in kernel.rounds[:-1] for fold in folds])
        self.f = Function("product", kernel, self.k)
        self.f.headers.append("product.h")

    def launch(self) -> Launch:
        f, kernel, roles, column = self.f, self.kernel, self.roles, self.column
        others = [axis for axis in roles.columns if axis != column]
        f.out.line("i64 prepared = -1;")
        with f.tasks([*roles.batch, *others, column], {column: MAX_LANES}, TILE // MAX_LANES):
            with f.block(f"if (prepared != {f.flat(roles.batch)})"):
                f.out.line(f"prepared = {f.flat(roles.batch)};")
                self.prologue()
            for matmul in self.factors:
                self.multiply(matmul)
            self.epilogue()
        each = sum(cost(kernel.ops[p]) for p in kernel.needed(self.matrices)) + self.row_count * len(self.factors)
        return f.launch(each * product(e for axis, e in enumerate(kernel.extents) if axis not in roles.rows))

    def row(self) -> str:
        """Where the workspace keeps the present row."""
        return self.f.flat(self.roles.rows)

    def prologue(self) -> None:
        f, kernel = self.f, self.kernel
        operands = list(dict.fromkeys(rows for rows, _ in self.factors.values()))
        passes = Passes(f, [*(fold_operands(kernel, folds) for folds in kernel.rounds[:-1]), operands], self.sizes)
        pitch = self.segment_count * padded(kernel.extents[self.k])
        for operand in operands:
            rows(f, f"rows{operand}", self.row_count, pitch)
        with f.loops(self.roles.rows, []):
            row = self.row()
            for folds in kernel.rounds[:-1]:
                passes.fold(folds)
            for fold in self.statistics:
                array = f.array(f"statistic{fold}", kernel.ops[fold].dtype, self.row_count)
                f.out.line(f"{array}[{row}] = {f.names[fold]};")
            with passes.sweep(operands):
                for operand in operands:
                    value = f"fw::only(live, {f.vector(operand)}, fw::floats{{}})"
                    f.out.line(f"fw::store(rows{operand}[{row}] + {passes.slot()}, {value}, fw::Full{{}});")

    def multiply(self, matmul: int) -> None:
        block = row_block(self.row_count)
        self.prepare(matmul, ceil_div(self.row_count, block) * block)
        self.call(matmul, block)

    def prepare(self, matmul: int, result_rows: Size) -> None:
        f, matrix = self.f, self.factors[matmul][1]
        with f.along(self.lanes):
            f.hoist([matrix])
        define_matrix(f, f"matrix{matmul}", matrix, self.column, self.k, self.lanes, self.segments)
        # The extra line keeps the rows out of each other's cache sets.
        rows(f, f"results{matmul}", result_rows, padded(minimum(self.kernel.outer[self.column], TILE)) + MAX_LANES)

    def call(self, matmul: int, block: int, part: str = "") -> None:
        """`part` is a method of `fw::Rows` that picks some of them."""
        f, column, operand = self.f, self.column, self.factors[matmul][0]
        ranges = f"begin{column}, end{column}, {f.arguments.value(self.segment_count) if self.segments else 1}"
        method = "dots" if self.lanes == self.k else "combinations"
        operands = f"results{matmul}{part}, rows{operand}{part}"
        f.out.line(f"fw::{method}<{block}>({operands}, {ranges}, {f.extent(self.k)}, matrix{matmul});")

    def epilogue(self) -> None:
        f, kernel, column = self.f, self.kernel, self.column
        with f.along(column), f.loops(self.roles.rows, []):
            row = self.row()
            for fold in self.statistics:
                f.define(fold, f"statistic{fold}[{row}]")
            with f.loops([column], kernel.stores, [column]):
                for matmul in self.factors:
                    value = f"fw::load(results{matmul}[{row}] + (i{column} - begin{column}), fw::Full{{}})"
                    f.define(matmul, value if f.is_vector(matmul) else f"{value}[0]")
                f.store(kernel.stores)


def rows(f: Function, name: str, count: Size, pitch: Size) -> None:
    """Sets aside an `fw::Rows` in the workspace."""
    data = f.array(f"{name}_data", torch.float32, count * pitch)
    f.preamble.append(f"fw::Rows {name}{{{data}, {f.arguments.value(count)}, {f.arguments.value(pitch)}}};")
