"""Reductions with the lanes along an inner axis. A thread passes over one row once for each round of folds."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusewright.devices.cpu.folding import contiguous_accesses, fold_operands, fold_type, inner_axes, split_stores, term
from fusewright.devices.cpu.function import Function, cost, inputs, padded, serial_axes
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import product
from fusewright.plan.assumptions import Assumptions, Refusal

# Sums move to double after this many elements, so their error does not grow with the row.
SUM_BLOCK = 1024
# A value that costs this much is kept for later passes. A cheaper one is quicker to compute again.
MIN_KEPT_COST = 8
# Bounds a thread's workspace. Much longer rows would also push the kept values out of every cache.
MAX_KEPT_ROW = 1 << 21


def row(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if not kernel.inner:
        return Refusal("the kernel has no folds")
    inner_stores, outer_stores = split_stores(kernel)
    # Indexed stores must keep their order.
    candidates = inner_axes(kernel)[-1 if any(kernel.ops[store].attr.steps for store in inner_stores) else 0 :]
    f = Function("row", kernel, max(candidates, key=lambda axis: (contiguous_accesses(kernel, axis), axis)))
    passes = Passes(f, [*(fold_operands(kernel, folds) for folds in kernel.rounds), inner_stores], sizes)
    serial = serial_axes(kernel)
    upcoming = _upcoming(f, inner_stores)
    with f.tasks([axis for axis in range(len(kernel.outer)) if axis not in serial]), f.loops(serial, []):
        for folds in kernel.rounds:
            passes.fold(folds, upcoming if folds is kernel.rounds[-1] else ())
        f.hoist(outer_stores)
        if inner_stores:
            with passes.sweep(inner_stores):
                f.store(inner_stores)
        f.store(outer_stores)
    return f.launch()


class Passes:
    """The passes over one row, given the ops that each must compute."""

    def __init__(self, f: Function, roots: Sequence[Sequence[int]], sizes: Assumptions) -> None:
        assert f.lanes is not None
        self.f, self.lanes, kernel = f, f.lanes, f.kernel
        self.others = [axis for axis in inner_axes(kernel) if axis != f.lanes]
        self.kept = _worth_keeping(f, roots)
        if self.kept and not sizes.at_most(product(kernel.inner), MAX_KEPT_ROW):
            self.kept = []
        self.filled: list[int] = []
        self.pitch = padded(kernel.extents[f.lanes])
        for position in self.kept:
            count = product(kernel.extents[axis] for axis in self.others) * self.pitch
            f.array(f"kept{position}", compute_type(kernel.ops[position].dtype), count)

    def slot(self) -> str:
        """The point's place in an array of the row."""
        run = f"{self.f.flat(self.others)} * {self.f.arguments.value(self.pitch, 'pitch')} + " if self.others else ""
        return f"{run}i{self.lanes}"

    def fold(self, folds: Sequence[int], prefetched: Sequence[str] = ()) -> None:
        f = self.f
        for fold in folds:
            f.out.line(f"fw::Fold<{fold_type(f.kernel.ops[fold])}> fold{fold};")
        with self.sweep(fold_operands(f.kernel, folds), folds):
            for fold in folds:
                f.out.line(f"fold{fold}.add({term(f, fold)}, live);")
            for address in prefetched:
                f.out.line(f"fw::prefetch({address});")
        for fold in folds:
            f.define(fold, f"fold{fold}.result()")

    @contextmanager
    def sweep(self, roots: Sequence[int], folds: Sequence[int] = ()) -> Iterator[None]:
        """Visits each point of the row, with `roots` computed."""
        f, lanes = self.f, self.lanes
        with f.loops(self.others, roots):
            f.hoist(roots)
            with self._blocks(folds), f.loops([lanes], [], [lanes] if folds else []):
                needed = f.kernel.needed(roots, self.filled)
                for position in inputs(f.kernel, roots, self.filled):
                    f.define(position, f"fw::load(kept{position} + {self.slot()}, fw::Full{{}})")
                f.hoist(roots)
                for position in self.kept:
                    if position in needed:
                        f.out.line(f"fw::store(kept{position} + {self.slot()}, {f.names[position]}, fw::Full{{}});")
                        self.filled.append(position)
                yield

    @contextmanager
    def _blocks(self, folds: Sequence[int]) -> Iterator[None]:
        if not folds:
            yield
            return
        with self.f.blocks(self.lanes, SUM_BLOCK):
            yield
            for fold in folds:
                self.f.out.line(f"fold{fold}.flush();")


def _upcoming(f: Function, inner_stores: Sequence[int]) -> list[str]:
    """Addresses to fetch during a pass that works within the caches, while memory would idle."""
    kernel, last = f.kernel, len(f.kernel.outer) - 1
    if len(kernel.rounds) < 2:
        return []
    addresses = []
    for position in (*kernel.find("load"), *inner_stores):
        op = kernel.ops[position]
        if not op.attr.steps and op.attr.place.strides[f.lanes] == 1 and op.attr.place.strides[last] != 0:
            next_row = f" + {f.stride(op.attr.place, last)}" if op.kind == "load" else ""
            addresses.append(f.address(op, ())[0] + next_row)
    return addresses


def _worth_keeping(f: Function, passes: Sequence[Sequence[int]]) -> list[int]:
    """The expensive vectors that one pass computes and a later one uses."""
    kernel = f.kernel
    kept: list[int] = []
    computed: set[int] = set()
    for roots in passes:
        for position in inputs(kernel, roots, sorted(computed)):
            again = [other for other in kernel.needed([position], kept) if f.is_vector(other)]
            if sum(_cost_again(f, other) for other in again) >= MIN_KEPT_COST:
                kept.append(position)
        computed.update(filter(f.is_vector, kernel.needed(roots)))
    return kept


def _cost_again(f: Function, position: int) -> int:
    """A second load finds its element in a cache, but one that is not contiguous still goes lane by lane."""
    op = f.kernel.ops[position]
    if op.kind != "load":
        return cost(op)
    return 1 if op.attr.place.strides[f.lanes] == 1 and not any(map(f.is_vector, op.args)) else MIN_KEPT_COST
