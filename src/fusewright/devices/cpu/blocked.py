"""Products of two large operands. A task is a block of the result, whose sums wait in the workspace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fusewright.devices.cpu.folding import inner_axes
from fusewright.devices.cpu.function import MAX_LANES, Function, serial_axes
from fusewright.devices.cpu.product import MAX_ROWS, factors, may_fail, rows, streams
from fusewright.fusion.geometry import Tasks
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.product import find_product
from fusewright.fusion.scheduler import Launch
from fusewright.ir.product import Product
from fusewright.ir.sizes import Size, ceil_div, maximum, minimum, product
from fusewright.plan.assumptions import Assumptions, Refusal

# As in blocked.h, and the largest tile of any target.
BLOCK_DEPTH, BLOCK_PITCH, TILE_ROWS, PANEL = 256, 272, 12, 32
# A block of the left operand stays in the second cache. It is computed again for each block of columns, and the right
# operand for each block of rows.
BLOCK_ROWS, BLOCK_COLUMNS = 264, 512
# Rows that are stored through an index, as into a cache, keep their order by all lying in one block.
MAX_ORDERED_ROWS = 2 * BLOCK_ROWS
# A multiplication costs this small a part of an elementwise op, whose loads and stores it is spared.
TERMS_FOR_A_UNIT = 2


def blocked(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    roles = find_product(kernel, sizes)
    if isinstance(roles, Refusal):
        return roles
    if len(kernel.rounds) > 1:
        return Refusal("it has a reduction besides its products")
    if may_fail(kernel, roles.left.positions + roles.right.positions, roles):
        return Refusal("computing an operand may fail")
    if sizes.at_most(roles.m, MAX_ROWS):
        return Refusal("it has few rows")
    if len(kernel.outer) - 1 in roles.rows:  # the epilogue's lanes should run along the memory that it stores to
        roles = roles.transposed()
    serial = set(serial_axes(kernel))
    if serial and not (serial <= set(roles.rows) and sizes.at_most(roles.m, MAX_ORDERED_ROWS)):
        return Refusal("it has indexed stores that must keep their order")
    return _Blocked(kernel, roles).launch()


class _Blocked:
    def __init__(self, kernel: Kernel, roles: Product) -> None:
        self.kernel, self.roles, self.factors = kernel, roles, factors(kernel, roles)
        operands = roles.left.positions + roles.right.positions
        self.k = max(inner_axes(kernel), key=lambda axis: (streams(kernel, operands, axis), axis))
        self.segments = [axis for axis in inner_axes(kernel) if axis != self.k]
        *others, self.column = roles.columns
        self.batch = [*roles.batch, *others]
        self.f = Function("blocked", kernel, self.column)
        self.f.headers.append("blocked.h")

    def count(self, axes: Sequence[int]) -> Size:
        return product(self.kernel.extents[axis] for axis in axes)

    def launch(self) -> Launch:
        f, roles, column, value = self.f, self.roles, self.column, self.f.arguments.value
        count, columns = self.count(roles.rows), self.kernel.outer[column]
        # Threads get equal numbers of tasks, so the blocks of rows are as even as can be.
        blocks = 1 if serial_axes(self.kernel) else maximum(ceil_div(count, BLOCK_ROWS), 1)
        height = maximum(ceil_div(count, blocks * TILE_ROWS), 1) * TILE_ROWS
        box = self.count(self.batch), ceil_div(count, height), ceil_div(columns, PANEL)
        f.array("held", torch.float32, PANEL * BLOCK_DEPTH + (2 * PANEL + height) * BLOCK_PITCH)
        for matmul in self.factors:
            rows(f, f"results{matmul}", height, minimum(box[2] * PANEL, BLOCK_COLUMNS) + MAX_LANES)
        runs = f"fw::Runs<3> run(task, {{{', '.join(map(value, box))}}}, {BLOCK_COLUMNS // PANEL})"
        with f.block(f"for ({runs}; run.more(); run.next())"):
            self.place(self.batch, "run.at[0]")
            f.out.line(f"const i64 top = run.at[1] * {value(height)}, begin{column} = run.at[2] * {PANEL};")
            end = f"fw::minimum(begin{column} + run.length * {PANEL}, {f.extent(column)})"
            f.out.line(f"const i64 end{column} = {end};")
            f.out.line(f"const i64 count = fw::minimum({value(count)} - top, i64({value(height)}));")
            for matmul in self.factors:
                self.multiply(matmul)
            self.epilogue()
        launch = f.launch(product(self.kernel.extents) * len(self.factors) // TERMS_FOR_A_UNIT)
        return launch._replace(geometry=Tasks(product(box), *launch.geometry[1:]))

    def place(self, axes: Sequence[int], flat: str) -> None:
        """Sets the coordinates along `axes` from a point's number among theirs."""
        for axis in reversed(axes):
            self.f.out.line(f"const i64 i{axis} = {flat}{'' if axis == axes[0] else f' % {self.f.extent(axis)}'};")
            flat += f" / {self.f.extent(axis)}"
        self.f.bound.update(axes)

    def multiply(self, matmul: int) -> None:
        f, column = self.f, self.column
        left, right = self.factors[matmul]
        with f.block(""):
            along = [self.operand("left", left, self.roles.rows), self.operand("right", right, [column])]
            along.append(str(all(self.kernel.ops[at].dtype == torch.bfloat16 for at in (left, right))).lower())
            with self.function("ahead", "", [column]):
                for op in (self.kernel.ops[at] for at in self.kernel.needed([right])):
                    if op.kind == "load" and not op.args and op.attr.place.strides[self.k] != 0:
                        f.out.line(f"fw::prefetch({f.address(op, ())[0]});")
            block = f"*(fw::Blocks*)held, top, begin{column}, end{column} - begin{column}"
            depth = f"{f.arguments.value(self.count(self.segments)) if self.segments else 1}, {f.extent(self.k)}"
            f.out.line(f"results{matmul}.count = count;")
            f.out.line(f"fw::blocked<{', '.join(along)}>(results{matmul}, {block}, {depth}, left, right, ahead);")

    @contextmanager
    def function(self, name: str, more: str, lines: Sequence[int]) -> Iterator[None]:
        with self.f.block(f"auto {name} = [&](i64 line, i64 segment, i64 i{self.k}{more}) FW_LAMBDA", [self.k], ";"):
            self.place(lines, "line")
            self.place(self.segments, "segment")
            yield

    def operand(self, name: str, position: int, lines: Sequence[int]) -> str:
        """Defines the function that gives an operand, and says whether its lanes run along K."""
        f, kernel = self.f, self.kernel
        across = len(lines) == 1 and streams(kernel, [position], lines[0]) > streams(kernel, [position], self.k)
        with f.along(lines[0] if across else self.k):
            f.hoist([position])
            with self.function(name, ", auto live", lines):
                f.hoist([position])
                f.out.line(f"return {f.vector(position)};")
        return "false" if across else "true"

    def epilogue(self) -> None:
        f, column = self.f, self.column
        with f.block("for (i64 row = 0; row < count; row++)"):
            self.place(self.roles.rows, "(top + row)")
            with f.loops([column], self.kernel.stores, [column]):
                for matmul in self.factors:
                    value = f"fw::load(results{matmul}[row] + (i{column} - begin{column}), fw::Full{{}})"
                    f.define(matmul, value if f.is_vector(matmul) else f"{value}[0]")
                f.store(self.kernel.stores)
