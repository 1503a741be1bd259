"""Kernels with a scan. A thread takes whole rows, or a band of columns, and goes through them in eager's order."""

from fusewright.devices.cpu.folding import contiguous_accesses, inner_axes, split_stores
from fusewright.devices.cpu.function import MAX_LANES, Function
from fusewright.devices.render import held_type
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.ir.primitives import SCANS
from fusewright.plan.assumptions import Assumptions, Refusal

# The running totals of this many columns stay in the first-level cache.
BAND = 1024


def scan(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if not kernel.find(*SCANS):
        return Refusal("the kernel has no scan")
    (at,) = kernel.find(*SCANS)
    op, outer, inner = kernel.ops[at], range(len(kernel.outer)), inner_axes(kernel)
    fold = f"fw::{SCANS[op.kind]}<{held_type(op.dtype)}>"
    inner_stores, outer_stores = split_stores(kernel)
    lanes = max([*outer, inner[-1]], key=lambda axis: (contiguous_accesses(kernel, axis), axis))
    f = Function("scan", kernel, lanes)

    if lanes in inner:
        with f.tasks(outer):
            f.out.line(f"fw::Scan<{fold}> running;")
            with f.loops(inner, inner_stores):
                f.hoist(op.args)
                f.define(at, f"running.add({f.vector(op.args[0])}, live)")
                f.store(inner_stores)
            f.store(outer_stores)
        return f.launch()

    total = f"{f.array('totals', op.dtype, BAND)} + (i{lanes} - begin{lanes})"
    with f.tasks([*(axis for axis in outer if axis != lanes), lanes], {lanes: MAX_LANES}, BAND // MAX_LANES):
        with f.loops([lanes], [], [lanes]):
            f.out.line(f"fw::store({total}, fw::all({fold}::identity), fw::Full{{}});")
        with f.loops([*inner, lanes], inner_stores, [lanes]):
            f.hoist(op.args)
            f.define(at, f"{fold}::combine(fw::load({total}, fw::Full{{}}), {f.vector(op.args[0])})")
            f.out.line(f"fw::store({total}, {f.names[at]}, fw::Full{{}});")
            f.store(inner_stores)
        if outer_stores:
            with f.loops([lanes], outer_stores, [lanes]):
                f.store(outer_stores)
    return f.launch()
