"""Kernels with a scan. A team of threads goes along a row tile by tile; down a column, the team is one thread.

Where rows are too few to fill the card, each is cut into pieces, and a first launch finds the pieces' totals.
"""

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import Lanes, accesses, choose_lanes, spans
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import held_type, literal
from fusewright.fusion.kernel import Kernel
from fusewright.ir.primitives import REDUCTIONS, SCANS, identity
from fusewright.ir.sizes import Size, ceil_div, maximum, minimum, product
from fusewright.plan.assumptions import Assumptions, Refusal

THREADS = 256
# The loads that a thread has in flight. Down a column they are single elements, so it needs more.
ROW_VECTORS, COLUMN_VECTORS = 4, 8
# A team is part of a warp, a warp or a block.
TEAMS = (1, 4, 32, THREADS)
# Rows are cut until a multiprocessor has this many threads. With fewer pieces the second read costs more than it gains.
WANTED_THREADS, MIN_PIECES = 2048, 8
# Each thread of a team goes through this many totals of earlier pieces at most.
MAX_TOTALS = 128
WIDEST_BYTES = 8


def scan(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if not kernel.find(*SCANS):
        return Refusal("it has no scan")
    last, rows = len(kernel.extents) - 1, product(kernel.outer)
    strides = [op.attr.place.strides for op in accesses(kernel) if spans(kernel, op)]
    down_columns = sum((steps[len(kernel.outer) - 1] == 1) - (steps[last] == 1) for steps in strides) > 0
    lanes = Lanes(last) if down_columns else choose_lanes(kernel, last, sizes, may_be_ragged=False)
    count = product(kernel.inner) // lanes.width
    vectors = COLUMN_VECTORS if down_columns else ROW_VECTORS
    team = 1 if down_columns else sizes.bucket(count // (2 * vectors), TEAMS)

    tiles = ceil_div(count, team * vectors)
    wanted = WANTED_THREADS * card.multiprocessors // team // maximum(rows, 1)
    pieces: Size = minimum(minimum(wanted, tiles), MAX_TOTALS * team)
    is_cut = sizes.at_most(MIN_PIECES, pieces)
    pieces = pieces if is_cut else 1

    body = Body(kernel, lanes, sizes)
    getters = {"rows": rows, "count": count, "pieces": pieces, "piece": ceil_div(tiles, pieces) * team * vectors}
    for name, size in getters.items():
        body.getter(name, size)
    _write_methods(body)

    def phase(name: str) -> Part:
        template = f"fw::scan<{THREADS}, {team}, {vectors}, fw::ScanPhase::{name}>"
        scratch = rows * pieces * kernel.ops[kernel.find(*SCANS)[0]].dtype.itemsize if is_cut else 0
        blocks = ceil_div(rows * pieces, THREADS // team)
        # Each warp of a block-wide team leaves a total for each vector, and one for the pieces before.
        totals = (vectors + 1) * (team // 32) * WIDEST_BYTES if team > 32 else 0
        return part("scan", template, body, blocks, THREADS, scratch=scratch, static_bytes=totals)

    return phase("totals")._replace(then=phase("after_totals")) if is_cut else phase("whole")


def _write_methods(body: Body) -> None:
    kernel, out = body.kernel, body.out
    (at,) = kernel.find(*SCANS)
    op, fold = kernel.ops[at], SCANS[kernel.ops[at].kind]
    out.line(f"using T = {held_type(op.dtype)};")
    out.line(f"static constexpr int lanes = {body.lanes.width};")
    out.line(f"static FW_INLINE T identity() {{ return {literal(repr(identity(fold, op.dtype)), op.dtype)}; }}")
    out.line(f"static FW_INLINE T step(T a, T b) {{ return fw::{REDUCTIONS[fold]}(a, b); }}")
    out.line(f"FW_INLINE T* totals() const {{ return (T*)p[{len(kernel.buffers)}]; }}")
    body.placer("place_outer", range(len(kernel.outer)))
    body.placer("place_inner", range(len(kernel.outer), len(kernel.extents)))
    held = body.fetcher(body.streamed_loads(), {})
    with (
        body.method("void terms(const Held<V>& held, const Point& at, T (&x)[V])", vector=True),
        body.compute(op.args, held) as names,
    ):
        out.line(f"x[l] = {names[op.args[0]]};")
    with body.method("void store(const Held<V>& held, const Point& at, const T (&x)[V])", vector=True):
        body.store([store for store in kernel.stores if kernel.is_inner(store)], held | {at: "x[l]"})
    with body.method("void store_outer(const Point& at)"):
        if outer := [store for store in kernel.stores if not kernel.is_inner(store)]:
            out.line("constexpr int V = 1;")
            body.store(outer, {})
