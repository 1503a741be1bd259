"""Reductions with the lanes along an outer axis. A thread streams down a band of columns."""

from fusewright.devices.cpu.folding import contiguous_accesses, fold_operands, fold_type, inner_axes, split_stores, term
from fusewright.devices.cpu.function import MAX_LANES, Function, inputs, serial_axes
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import product, provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

# The columns of a band, shared among its folds: their partial results stay in the first-level cache.
BAND = 4096
# A band that is read several times is narrower, so that it may stay in a cache itself.
REREAD_BAND = 256
# Rows read side by side and folded in registers. Memory is quicker with a few streams than with one.
STRIP = 8
# Sums move to double after this many strips, so their error does not grow with the column.
SUM_STRIPS = 32
# So short a row is not worth folding across the lanes, even if it is contiguous.
MAX_SHORT_ROW = 7
# With so few columns most lanes would idle.
MAX_FEW_COLUMNS = 3


def column(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if not kernel.inner:
        return Refusal("the kernel has no folds")
    inner_stores, outer_stores = split_stores(kernel)
    if serial_axes(kernel) or any(kernel.ops[store].attr.steps for store in kernel.stores):
        return Refusal("indexed stores must keep their order")
    wide = [axis for axis, extent in enumerate(kernel.outer) if not provably_le(extent, MAX_FEW_COLUMNS)]
    if not wide:
        return Refusal("there are too few columns")
    lanes = max(wide, key=lambda axis: (contiguous_accesses(kernel, axis), axis))
    along_rows = max(contiguous_accesses(kernel, axis) for axis in inner_axes(kernel))
    if contiguous_accesses(kernel, lanes) <= along_rows and not provably_le(product(kernel.inner), MAX_SHORT_ROW):
        return Refusal("memory runs along the rows")

    passes, fold_count = len(kernel.rounds) + bool(inner_stores), sum(map(len, kernel.rounds))
    blocks = max((BAND if passes == 1 else REREAD_BAND) // fold_count // MAX_LANES, 1)
    f = Function("column", kernel, lanes)
    band = _Band(f, lanes, blocks * MAX_LANES)
    with f.tasks([*(axis for axis in range(len(kernel.outer)) if axis != lanes), lanes], {lanes: MAX_LANES}, blocks):
        for folds in kernel.rounds:
            band.fold(folds)
        if inner_stores:
            # Then nothing is loaded after the stores that might overwrite it.
            band.prepare(kernel.stores)
            with f.loops([*inner_axes(kernel), lanes], inner_stores, [lanes]):
                band.recall(inner_stores)
                f.store(inner_stores)
        if outer_stores:
            with f.loops([lanes], outer_stores, [lanes]):
                band.recall(outer_stores)
                f.store(outer_stores)
    return f.launch()


class _Band:
    """Holds a value for each column of the band in arrays: the folds' results, and what follows from them."""

    def __init__(self, f: Function, lanes: int, width: int) -> None:
        self.f, self.lanes, self.width = f, lanes, width
        self.column = f"i{lanes} - begin{lanes}"
        self.held: list[int] = []

    def recall(self, roots: list[int]) -> None:
        for position in inputs(self.f.kernel, roots, self.held):
            self.f.define(position, f"fw::load(held{position} + ({self.column}), fw::Full{{}})")

    def prepare(self, roots: list[int]) -> None:
        """Compute once what `roots` need that is the same all down a column."""
        f, kernel = self.f, self.f.kernel
        f.hoist(roots)
        needed = kernel.needed(roots, self.held)
        steady = [p for p in needed if f.is_vector(p) and not kernel.is_inner(p) and p not in kernel.stores]
        if fresh := inputs(kernel, roots, steady):
            with f.loops([self.lanes], [], [self.lanes]):
                self.recall(fresh)
                f.hoist(fresh)
                for position in fresh:
                    dtype = compute_type(kernel.ops[position].dtype)
                    array = f.array(f"held{position}", dtype, self.width)
                    f.out.line(f"fw::store({array} + ({self.column}), {f.names[position]}, fw::Full{{}});")
            self.held += fresh

    def fold(self, folds: list[int]) -> None:
        f, kernel, lanes = self.f, self.f.kernel, self.lanes
        operands = fold_operands(kernel, folds)
        self.prepare(operands)
        for fold in folds:
            f.out.line(
                f"fw::Columns<{fold_type(kernel.ops[fold])}, {self.width}> fold{fold}(end{lanes} - begin{lanes});"
            )
        *slower, last = inner_axes(kernel)
        f.out.line(f"i64 strips{folds[0]} = 0;")
        with f.loops(slower, operands), f.blocks(last, STRIP):
            with f.loops([lanes], operands, [lanes]):
                self.recall(operands)
                for fold in folds:
                    f.out.line(f"auto strip{fold} = fw::all({fold_type(kernel.ops[fold])}::identity);")
                with f.loops([last], operands, [last]):
                    f.hoist(operands)
                    for fold in folds:
                        combine = f"{fold_type(kernel.ops[fold])}::combine"
                        f.out.line(f"strip{fold} = {combine}(strip{fold}, {term(f, fold)});")
                for fold in folds:
                    f.out.line(f"fold{fold}.add({self.column}, strip{fold});")
            with f.block(f"if (++strips{folds[0]} % {SUM_STRIPS} == 0)"):
                for fold in folds:
                    f.out.line(f"fold{fold}.flush();")
        for fold in folds:
            if f.is_vector(fold):
                f.out.line(f"const auto* const held{fold} = fold{fold}.results();")
                self.held.append(fold)
            else:
                f.define(fold, f"*fold{fold}.results()")
