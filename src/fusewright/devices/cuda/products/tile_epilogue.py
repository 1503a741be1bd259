"""The members through which `tiled.cuh` runs an epilogue.

A lane finishes several rows of the same columns. What those share, such as a batch norm's factors, is computed once.
"""

from collections.abc import Sequence

from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.render import held_type
from fusewright.fusion.kernel import FOLDS

# With more vectors of columns than this, no registers are left to load those of the next patch ahead.
MAX_EARLY_COLUMN_LOADS = 4


def write_tile_epilogue(body: Body, rows: Sequence[int]) -> None:
    """`rows` are the axes along a tile's rows."""
    kernel, ops, out = body.kernel, body.kernel.ops, body.out
    needed, shared = kernel.needed(kernel.stores), set[int]()
    for at in needed if body.lanes.width > 1 else ():  # with one lane, a thread's columns change from row to row
        is_own = ops[at].kind in (*FOLDS, "store", "accumulate") or not kernel.axes[at].isdisjoint(rows)
        if not is_own and shared.issuperset(ops[at].operands):
            shared.add(at)
    used = {operand for at in needed if at not in shared for operand in ops[at].operands}
    factors = sorted(at for at in used & shared & body.varying if ops[at].dtype.is_floating_point)
    by_column = [at for at in body.streamed_loads() if at in kernel.needed(factors)]
    by_point = [at for at in body.streamed_loads() if at in kernel.needed(kernel.stores, factors)]

    out.line(f"static constexpr int lanes = {body.lanes.width};")
    out.line(f"static constexpr bool early_columns = {str(len(by_column) <= MAX_EARLY_COLUMN_LOADS).lower()};")
    loaded = body.fetcher(by_column, {}, struct="ColumnLoads")
    with out.block("template <int V> struct Factors", ";"):
        for at in factors:
            out.line(f"{held_type(ops[at].dtype)} v{at}[V];")
    known = {at: f"factors.v{at}[l]" for at in factors}
    with (
        body.method("void derive(Factors<V>& factors, const ColumnLoads<V>& held, const Point& at)", vector=True),
        body.compute(factors, loaded) as names,
    ):
        for at in factors:
            out.line(f"{known[at]} = {names[at]};")

    known |= body.fetcher(by_point, {}) | {fold: f"sums[{at}][l]" for at, fold in enumerate(kernel.find("matmul"))}
    with body.method("void prefetch(const Point& at)"):
        for at in by_point:
            if not ops[at].operands and not kernel.axes[at].isdisjoint(rows):
                out.line(f"fw::prefetch_l2({body.pointer(ops[at], {}, False)});")
    operands = "const Held<V>& held, const Factors<V>& factors, const float (&sums)[products][V]"
    with body.method(f"void store({operands}, const Point& at)", vector=True):
        body.store(kernel.stores, known)
