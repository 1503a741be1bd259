"""Plain scalar loops, valid for every kernel but attention."""

from fusewright.devices.cpu.folding import fold_operands, fold_type, inner_axes, split_stores, term
from fusewright.devices.cpu.function import Function, serial_axes
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.plan.assumptions import Assumptions


def generic(kernel: Kernel, sizes: Assumptions) -> Launch:
    f = Function("generic", kernel, None)
    serial = serial_axes(kernel)
    inner_stores, outer_stores = split_stores(kernel)
    with f.tasks([axis for axis in range(len(kernel.outer)) if axis not in serial]), f.loops(serial, []):
        for folds in kernel.rounds:
            for fold in folds:
                f.out.line(f"fw::ScalarFold<{fold_type(kernel.ops[fold])}> fold{fold};")
            operands = fold_operands(kernel, folds)
            with f.loops(inner_axes(kernel), operands):
                f.hoist(operands)
                for fold in folds:
                    f.out.line(f"fold{fold}.add({term(f, fold)});")
            for fold in folds:
                f.define(fold, f"fold{fold}.result()")
        f.hoist(outer_stores)
        if inner_stores:
            with f.loops(inner_axes(kernel), inner_stores):
                f.store(inner_stores)
        f.store(outer_stores)
    return f.launch()
