"""What the product templates share: the part that each axis plays, and loads that are issued ahead of their use."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import Lanes
from fusewright.devices.render import C_TYPES
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.fusion.scheduler import Refusal
from fusewright.ir.sizes import hint, product


class Product(NamedTuple):
    """Fold `folds[i]` multiplies `lefts[i]`, of M rows, by `rights[i]`, of N columns. By hints, M is at most N."""

    folds: list[int]
    lefts: list[int]
    rights: list[int]
    rows: list[int]  # the axes along which only the lefts vary
    columns: list[int]  # and only the rights
    batch: list[int]  # the other outer axes


def find_product(kernel: Kernel) -> Product | Refusal:
    folds, ops = kernel.find("matmul"), kernel.ops
    if not folds:
        return Refusal("it has no matrix product")
    if any(ops[fold].dtype != torch.float32 for fold in folds):
        return Refusal("its products do not accumulate in float32")
    if any(map(kernel.is_inner, kernel.stores)):
        return Refusal("it stores along the product's inner axes")
    outer = range(len(kernel.outer))

    def only(own: Sequence[int], others: Sequence[int]) -> list[int]:
        moves = [axis for axis in outer if all(axis in kernel.axes[at] for at in own)]
        return [axis for axis in moves if not any(axis in kernel.axes[at] for at in others)]

    def weight(own: int, other: int) -> int:
        return hint(product(kernel.outer[axis] for axis in only([own], [other])))

    a, b = ops[folds[0]].args
    leading = only([a], [b]) if weight(a, b) > weight(b, a) else only([b], [a])
    if not leading:
        return Refusal("its operands vary along the same axes")
    pairs = [sorted(ops[fold].args, key=lambda arg: leading[-1] in kernel.axes[arg]) for fold in folds]
    lefts, rights = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    rows, columns = only(lefts, rights), only(rights, lefts)
    if not columns:
        return Refusal("its products do not share their columns")
    for at in kernel.find(*FOLDS):
        if at not in folds and not kernel.axes[at].isdisjoint(columns):
            return Refusal("a reduction differs from column to column")
        if not set(ancestors(kernel, ops[at].args)).isdisjoint(folds):
            return Refusal("a reduction needs the result of a product")
    return Product(folds, lefts, rights, rows, columns, [axis for axis in outer if axis not in rows + columns])


def ancestors(kernel: Kernel, roots: Iterable[int]) -> list[int]:
    """`roots` and all that they need, folds included."""
    found = set(roots)
    for at in reversed(range(len(kernel.ops))):
        if at in found:
            found.update(kernel.ops[at].operands)
    return sorted(found)


def is_constant(kernel: Kernel, at: int) -> bool:
    """Whether an op may be computed before the previous kernel ends."""
    ops = [kernel.ops[needed] for needed in ancestors(kernel, [at])]
    return all(kernel.buffers[op.attr.buffer].constant if op.kind == "load" else op.kind not in FOLDS for op in ops)


def main_loads(kernel: Kernel, operands: Iterable[int], axes: Sequence[int]) -> list[int]:
    """The loads that give the operands a new element at each step along `axes` and along the inner axes."""
    loads = [at for at in kernel.needed(operands) if kernel.ops[at].kind == "load"]
    return [at for at in loads if kernel.axes[at] >= {*axes, *range(len(kernel.outer), len(kernel.extents))}]


def stride(kernel: Kernel, load: int, axis: int) -> object:
    return kernel.ops[load].attr.place.strides[axis]


def write_fetcher(body: Body, name: str, roots: Iterable[int], streamed: Sequence[int] = ()) -> dict[int, str]:
    """Writes a struct with the loads that `roots` need, and `fetch` to fill it. Gives their names in `held`.

    The `Early` half needs nothing from the previous kernel. The `streamed` loads are read once, and bypass L1.
    """
    kernel, ops, width = body.kernel, body.kernel.ops, body.lanes.width
    loads = [
        at
        for at in kernel.needed(roots)
        if ops[at].kind == "load"
        and body.varying.isdisjoint(ops[at].args)
        and all(ops[needed].kind not in FOLDS for needed in ancestors(kernel, [at]))
    ]
    body.out.line()
    with body.out.block(f"struct {name}", ";"):
        for at in loads:
            body.out.line(f"fw::Pack<{C_TYPES[ops[at].dtype]}, {width if at in body.varying else 1}> v{at};")
    for phase in ("Early", "Late"):
        with body.method(f"void fetch(fw::{phase}, {name}& held, const Point& at)"):
            body.out.line(f"constexpr int V = {width};")
            for at in loads:
                if is_constant(kernel, at) == (phase == "Early"):
                    _write_load(body, at, at in streamed)
    return {at: f"fw::lane(held.v{at}, {'l' if at in body.varying else 0})" for at in loads}


def write_prefetcher(body: Body, name: str, loads: Iterable[int]) -> None:
    """Writes the `Ahead` half of a fetcher, for the loads whose addresses depend on no other."""
    with body.method(f"void fetch(fw::Ahead, {name}&, const Point& at)"):
        for op in (body.kernel.ops[at] for at in loads):
            if not op.operands:
                body.out.line(f"fw::prefetch_l2({body.pointer(op, {}, False)});")


def _write_load(body: Body, at: int, streamed: bool) -> None:
    op = body.kernel.ops[at]
    with body.out.block(""):
        if at in body.varying and not body.is_wide(op):
            with body.compute(op.operands, {}) as names:
                body.out.line(f"held.v{at}.v[l] = {body.narrow_load(op, names, True)};")
            return
        names, _ = body.prepare(op.operands, {})
        if at not in body.varying:
            body.out.line(f"held.v{at}.v[0] = {body.narrow_load(op, names, False)};")
        elif streamed and op.mask is None and is_constant(body.kernel, at):
            body.out.line(f"held.v{at} = fw::stream<V>({body.pointer(op, names, False)});")
        else:
            body.out.line(f"held.v{at} = {body.wide_load(op, names)};")


def write_epilogue(body: Body, found: Product, known: Mapping[int, str], parameters: str = "") -> None:
    """Writes `Extra`, with the loads of one output point, and `finish`, which stores it."""
    kernel = body.kernel
    body.use_lanes(Lanes(found.columns[-1]))
    held = write_fetcher(body, "Extra", [arg for at in kernel.stores for arg in kernel.ops[at].args])
    sums = {fold: f"sums[{number}]" for number, fold in enumerate(found.folds)}
    with body.method(f"void finish(const float* sums, const Extra& held, const Point& at{parameters})"):
        body.out.line("constexpr int V = 1;")
        body.store(kernel.stores, {**known, **held, **sums})
