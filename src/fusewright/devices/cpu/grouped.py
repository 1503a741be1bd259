"""Products in which an index chooses each row's matrix.

A thread sorts the rows by that index as it copies them. For each tile of columns it then goes through the groups.
"""

import torch

from fusewright.devices.cpu.function import serial_axes
from fusewright.devices.cpu.product import MAX_ROW_BLOCK, FewRows, may_fail
from fusewright.fusion.groups import find_groups
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.ir.product import Product
from fusewright.ir.sizes import Size
from fusewright.plan.assumptions import Assumptions, Refusal

# Each thread keeps a copy of all rows, and a count for each group. Past these limits each row takes its matrix alone.
MAX_SORTED_ROWS, MAX_GROUPS = 2048, 4096


def grouped(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if isinstance(found := find_groups(kernel, sizes), Refusal):
        return found
    assert found.groups
    if not (sizes.at_most(found.m, MAX_SORTED_ROWS) and sizes.at_most(found.groups.matrices, MAX_GROUPS)):
        return Refusal("it has too many groups or rows to sort")
    if not set(serial_axes(kernel)) <= set(found.rows):
        return Refusal("indexed stores must keep their order, and one thread walks only the rows")
    if may_fail(kernel, found.right.positions, found._replace(batch=found.rows)):
        return Refusal("computing the matrix may fail")
    return _SortedRows(kernel, found, sizes).launch()


class _SortedRows(FewRows):
    def __init__(self, kernel: Kernel, roles: Product, sizes: Assumptions) -> None:
        super().__init__(kernel, roles, sizes)
        assert roles.groups
        self.groups = roles.groups
        self.f.scheduler = "grouped"
        self.f.headers.append("grouped.h")

    def row(self) -> str:
        return f"places[{super().row()}]"

    def prologue(self) -> None:
        f, (count, index) = self.f, self.groups
        f.array("places", torch.int64, self.row_count)
        f.array("starts", torch.int64, count + 1)
        with f.loops(self.roles.rows, []):
            f.hoist([index])
            f.out.line(f"{self.row()} = {f.names[index]};")
        f.out.line(f"fw::sort_rows(places, {self._value(self.row_count)}, starts, {self._value(count)});")
        super().prologue()

    def multiply(self, matmul: int) -> None:
        """A last block of rows spills into the next group's results, which are computed after it."""
        f, (count, index) = self.f, self.groups
        with f.block(f"for (i64 group = 0; group < {self._value(count)}; group++)", self.roles.rows):
            f.out.line("const i64 first = starts[group], end = starts[group + 1];")
            f.out.line("if (first == end) continue;")
            f.define(index, "group")
            self.prepare(matmul, self.row_count + MAX_ROW_BLOCK)
            for head, block in ("if (end - first == 1)", 1), ("else", MAX_ROW_BLOCK):
                with f.block(head):
                    self.call(matmul, block, ".between(first, end)")

    def _value(self, size: Size) -> str:
        return self.f.arguments.value(size)
