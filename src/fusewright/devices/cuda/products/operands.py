"""What the product templates share: loads that are issued ahead of their use, and the epilogue."""

from collections.abc import Iterable, Mapping, Sequence

from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import Lanes
from fusewright.devices.render import C_TYPES
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.fusion.product import ancestors
from fusewright.ir.product import Product


def is_constant(kernel: Kernel, at: int) -> bool:
    """Whether an op may be computed before the previous kernel ends."""
    ops = [kernel.ops[needed] for needed in ancestors(kernel, [at])]
    return all(kernel.buffers[op.attr.buffer].constant if op.kind == "load" else op.kind not in FOLDS for op in ops)


def write_fetcher(
    body: Body, name: str, roots: Iterable[int], streamed: Sequence[int] = (), in_row: Sequence[int] | None = None
) -> dict[int, str]:
    """Writes a struct with the loads that `roots` need, and `fetch` to fill it. Gives their names in `held`.

    The `Early` half needs nothing from the previous kernel. The `streamed` loads are read once, and bypass L1. With
    `in_row`, `fetch` also takes a `Row`, which has those ops.
    """
    kernel, ops, width = body.kernel, body.kernel.ops, body.lanes.width
    loads = [
        at
        for at in kernel.needed(roots, in_row or ())
        if ops[at].kind == "load"
        and body.varying.isdisjoint(ops[at].args)
        and all(ops[needed].kind not in FOLDS for needed in ancestors(kernel, [at]))
    ]
    known, row = {at: f"row.v{at}" for at in in_row or ()}, "" if in_row is None else ", const Row& row"
    body.out.line()
    with body.out.block(f"struct {name}", ";"):
        for at in loads:
            body.out.line(f"fw::Pack<{C_TYPES[ops[at].dtype]}, {width if at in body.varying else 1}> v{at};")
    for phase in ("Early", "Late"):
        with body.method(f"void fetch(fw::{phase}, {name}& held, const Point& at{row})"):
            body.out.line(f"constexpr int V = {width};")
            for at in loads:
                is_early = is_constant(kernel, at) and known.keys().isdisjoint(ancestors(kernel, [at]))
                if is_early == (phase == "Early"):
                    _write_load(body, at, at in streamed, known)
    return {at: f"fw::lane(held.v{at}, {'l' if at in body.varying else 0})" for at in loads}


def write_prefetcher(body: Body, name: str, loads: Iterable[int]) -> None:
    """Writes the `Ahead` half of a fetcher, for the loads whose addresses depend on no other."""
    with body.method(f"void fetch(fw::Ahead, {name}&, const Point& at)"):
        for op in (body.kernel.ops[at] for at in loads):
            if not op.operands:
                body.out.line(f"fw::prefetch_l2({body.pointer(op, {}, False)});")


def _write_load(body: Body, at: int, streamed: bool, known: Mapping[int, str]) -> None:
    op = body.kernel.ops[at]
    with body.out.block(""):
        if at in body.varying and not body.is_wide(op):
            with body.compute(op.operands, known) as names:
                body.out.line(f"held.v{at}.v[l] = {body.narrow_load(op, names, True)};")
            return
        names, _ = body.prepare(op.operands, known)
        if at not in body.varying:
            body.out.line(f"held.v{at}.v[0] = {body.narrow_load(op, names, False)};")
        elif streamed and op.mask is None and body.kernel.buffers[op.attr.buffer].constant:
            body.out.line(f"held.v{at} = fw::stream<V>({body.pointer(op, names, False)});")
        else:
            body.out.line(f"held.v{at} = {body.wide_load(op, names)};")


def write_epilogue(body: Body, found: Product, known: Mapping[int, str], parameters: str = "") -> None:
    """Writes `Extra`, with the loads of one output point, and `finish`, which stores it."""
    kernel = body.kernel
    body.use_lanes(Lanes(found.columns[-1]))
    held = write_fetcher(body, "Extra", [arg for at in kernel.stores for arg in kernel.ops[at].args])
    sums = {fold: f"sums[{number}]" for number, fold in enumerate(kernel.find("matmul"))}
    with body.method(f"void finish(const float* sums, const Extra& held, const Point& at{parameters})"):
        body.out.line("constexpr int V = 1;")
        body.store(kernel.stores, {**known, **held, **sums})
