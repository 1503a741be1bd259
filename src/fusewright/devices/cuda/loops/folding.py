"""Kernels with folds: a team of threads takes one outer point, or a vector of them, through every round of folds.

`row` has its lanes along the inner axes, and keeps a row in registers if it fits, so that it is read once. `reduction`
has them along an outer axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.loops.pointwise import write_shift
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import Lanes, choose_lanes, spans
from fusewright.devices.cuda.writing.parts import MAX_STATIC_BYTES, Part, part
from fusewright.devices.render import held_type, literal
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS, identity
from fusewright.ir.sizes import Size, ceil_div, hint, product, provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

THREADS = 256
# A value that costs this much is kept between rounds, unless that takes more registers than a full block may have.
KEPT_COST, MAX_KEPT_REGISTERS = 4, 32
# With this few registers for the row, a thread fits in 64, and a multiprocessor takes 1024 threads.
LIGHT_REGISTERS, LIGHT_THREADS = 32, 1024
# A row is held only while its vectors take at most this many of a thread's registers.
MAX_HELD_REGISTERS = 96
STREAMED_VECTORS, MAX_EARLY_LOADS = 4, 8
MAILBOX_BYTES = 8  # as in ptx.cuh


class Team(NamedTuple):
    threads: int  # in each block
    vectors: int  # for each thread, at once
    blocks: int = 1  # a cluster

    @property
    def capacity(self) -> int:
        return self.threads * self.vectors * self.blocks


# By the vectors in a row. With many rows, each thread should have about four loads in flight.
FULL_TEAMS = (
    *(Team(threads, 1) for threads in (1, 2, 4, 8)),
    *(Team(threads, 2) for threads in (8, 16, 32)),
    *(Team(threads, vectors) for threads in (32, 64, 128, 256) for vectors in (3, 4)),
    # A long row's blocks wait for each other. Several small blocks on a multiprocessor, each holding much, hide that.
    *(Team(256, vectors, blocks) for blocks in (1, 2, 4, 8, 16) for vectors in (5, 6, 7, 8)),
    Team(512, 8),  # for a card without clusters
)
# With too few rows to fill the card, latency counts: as many threads as there are vectors.
SPREAD_TEAMS = (
    *(Team(threads, 1) for threads in (1, 2, 4, 8, 16, 32, 64, 128, 256)),
    *(Team(256, 2), Team(512, 2)),
    *(Team(512, 1, 4), Team(512, 1, 8), Team(512, 2, 8), Team(512, 4, 8), Team(512, 4, 16)),
)
# Up to this many vectors, a row takes one round trip to memory with either kind of team.
MAX_UNSPREAD_VECTORS = 256
# With this many rounds, as `topk` has, a thread's own work is the time. A short row then goes to a whole warp.
MANY_ROUNDS, MAX_SPREAD_ELEMENTS = 4, 16
# Many rows this short that are not made of whole vectors go element by element, so each thread must load several.
MAX_SHORT_ROW, MIN_SHORT_ROWS, SHORT_ROW_THREADS = 128, 4096, 16


def choose_team(rows: Size, vectors: Size, sizes: Assumptions, card: Card) -> Team:
    few = not sizes.at_most(vectors, MAX_UNSPREAD_VECTORS) and sizes.at_most(rows, card.multiprocessors // 8)
    teams = [team for team in (SPREAD_TEAMS if few else FULL_TEAMS) if team.blocks <= card.largest_cluster]
    largest = max(teams, key=lambda team: team.capacity)
    return next((team for team in teams if sizes.at_most(vectors, team.capacity)), largest)


def _over_a_warp(lanes: Lanes, length: Size, sizes: Assumptions) -> tuple[Lanes, Team]:
    each = sizes.bucket(ceil_div(length, 32), (1, 2, 4, 8, MAX_SPREAD_ELEMENTS))
    width = min(lanes.width, each)
    return lanes._replace(width=width), Team(32, each // width)


def row(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if not kernel.inner:
        return Refusal("it has no reduction")
    rows, length = product(kernel.outer), product(kernel.inner)
    is_short = isinstance(length, int) and 32 < length <= MAX_SHORT_ROW and provably_le(MIN_SHORT_ROWS, rows)
    lanes = choose_lanes(kernel, len(kernel.extents) - 1, sizes, may_be_ragged=len(kernel.inner) == 1 and not is_short)
    if len(kernel.rounds) >= MANY_ROUNDS and sizes.at_most(length, 32 * MAX_SPREAD_ELEMENTS) and not lanes.ragged:
        lanes, team = _over_a_warp(lanes, length, sizes)
    elif is_short and lanes.width < 4:
        team = Team(SHORT_ROW_THREADS, hint(ceil_div(length, lanes.width * SHORT_ROW_THREADS)))
    else:
        team = choose_team(rows, length // lanes.width, sizes, card)
    body = Body(kernel, lanes, sizes)
    if lanes.ragged:  # one thread for each point at the ends
        team = team._replace(threads=max(team.threads, 2 * lanes.width))
    while _row_bytes(kernel, team) > MAX_STATIC_BYTES:  # very many folds; a single warp needs no shared memory
        team = team._replace(blocks=team.blocks // 2) if team.blocks > 1 else team._replace(threads=32)
    loads = [at for at in body.streamed_loads() if kernel.is_inner(at)]
    if team.vectors > 2:  # a weight comes from the cache, and is not worth the registers to load it early
        loads = [at for at in loads if spans(kernel, kernel.ops[at])]
    kept = _kept_between_rounds(body)
    if len(kept) * lanes.width * team.vectors > MAX_KEPT_REGISTERS:
        kept = []
    registers = sum(kernel.ops[at].dtype.itemsize for at in loads + kept) * lanes.width * team.vectors // 4
    holds = sizes.at_most(length, team.capacity * lanes.width + lanes.ragged * (lanes.width - 1))
    holds &= registers <= MAX_HELD_REGISTERS
    if not holds or (len(kernel.rounds) == 1 and not any(map(kernel.is_inner, kernel.stores))):
        # Nothing is held, so more blocks help only while the card is not full.
        while team.blocks > 1 and sizes.at_most(2 * card.multiprocessors, rows * (team.blocks // 2)):
            team, holds = team._replace(blocks=team.blocks // 2), False

    body.getter("groups", rows)
    body.placer("place_outer", range(len(kernel.outer)))
    if lanes.ragged:
        write_shift(body)
    _write_rounds(body, loads, kept if holds else [])
    threads = max(team.threads, THREADS)
    template = (
        f"fw::folding<fw::RowTeam<{threads}, {team.threads}, {team.blocks}>, {team.vectors}, {str(holds).lower()}>"
    )
    blocks = ceil_div(rows, threads // team.threads) * team.blocks
    resident = LIGHT_THREADS // threads if team.vectors > 4 and registers <= LIGHT_REGISTERS else 1
    made = part("row", template, body, blocks, threads, cluster=team.blocks, blocks_per_multiprocessor=resident)
    return made._replace(header="folding.cuh", static_bytes=_row_bytes(kernel, team), brief_if_packed=True)


def _result_bytes(kernel: Kernel, fold: int) -> int:
    """In shared memory, a partial result of a narrow type is widened to an int or a float."""
    return max(kernel.ops[fold].dtype.itemsize, 4)


def _row_bytes(kernel: Kernel, team: Team) -> int:
    """The shared memory in which the warps of a `RowTeam` meet: each fold has a slot for each warp of the cluster."""
    if team.threads <= 32 and team.blocks == 1:
        return 0
    slots = max(team.threads, THREADS) // 32 * team.blocks
    results = sum(_result_bytes(kernel, fold) for folds in kernel.rounds for fold in folds)
    return slots * results + MAILBOX_BYTES * len(kernel.rounds) * (team.blocks > 1)


def _column_bytes(kernel: Kernel, lanes: int, side_by_side: int) -> int:
    """The shared memory in which the warps of a `ColumnTeam` meet. Folds of one type take turns in the same slots."""
    types = {held_type(kernel.ops[at].dtype): _result_bytes(kernel, at) for folds in kernel.rounds for at in folds}
    return lanes * (THREADS // 32) * side_by_side * sum(types.values()) if side_by_side < THREADS else 0


def _moves_inside(kernel: Kernel, access: int) -> bool:
    """Whether its address changes along an inner axis, through a stride or through an index."""
    op = kernel.ops[access]
    indices = op.args[op.kind != "load" :]
    return any(stride != 0 for stride in op.attr.place.strides[len(kernel.outer) :]) or any(
        map(kernel.is_inner, indices)
    )


def reduction(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    axis = len(kernel.outer) - 1
    moving = [kernel.ops[at] for at in kernel.find("load", "store") if _moves_inside(kernel, at)]
    main = [op for op in moving if spans(kernel, op)] or moving
    votes = sum((op.attr.place.strides[axis] == 1) - (op.attr.place.strides[-1] == 1) for op in main)
    if votes <= 0:
        return Refusal("the reduced axis is the fastest in memory")
    lanes = choose_lanes(kernel, axis, sizes, may_be_ragged=False)
    body = Body(kernel, lanes, sizes)
    groups = product(kernel.outer) // lanes.width
    # A warp reads one stretch of memory if that leaves enough blocks; a short fold needs few threads.
    if sizes.at_most(product(kernel.inner), 4 * STREAMED_VECTORS):
        side_by_side = THREADS
    else:
        fits = _column_bytes(kernel, lanes.width, 32) <= MAX_STATIC_BYTES
        side_by_side = 32 if fits and sizes.at_most(32 * card.multiprocessors, groups) else 8
    body.getter("groups", groups)
    body.placer("place_outer", range(axis + 1))
    loads = [at for at in body.streamed_loads() if kernel.is_inner(at)]
    # Columns that are visited several times, as a recurrent state is, stay in registers with all that scales them.
    is_revisited = len(kernel.rounds) + any(map(kernel.is_inner, kernel.stores)) > 1
    holds = is_revisited and sizes.at_most(product(kernel.inner), THREADS // side_by_side * STREAMED_VECTORS)
    factors = [at for at in kernel.find("load") if kernel.is_inner(at) and at not in body.varying]
    held = [*loads, *(at for at in factors if not kernel.ops[at].operands)]
    holds = holds and (len(loads) * lanes.width + len(factors)) * STREAMED_VECTORS <= MAX_HELD_REGISTERS
    early = [at for at in kernel.find("load") if not kernel.is_inner(at) and not kernel.depths[at]]
    _write_rounds(body, held if holds else loads, [], early if holds and len(early) <= MAX_EARLY_LOADS else ())
    template = f"fw::folding<fw::ColumnTeam<{THREADS}, {side_by_side}>, {STREAMED_VECTORS}, {str(holds).lower()}>"
    made = part("reduction", template, body, ceil_div(groups, side_by_side), THREADS)
    return made._replace(header="folding.cuh", static_bytes=_column_bytes(kernel, lanes.width, side_by_side))


def _phases(kernel: Kernel) -> list[list[int]]:
    """What each round folds, and then what is stored at every point."""
    rounds = [[arg for fold in folds for arg in kernel.ops[fold].args] for folds in kernel.rounds]
    return [*rounds, [arg for at in kernel.stores if kernel.is_inner(at) for arg in kernel.ops[at].args]]


def _kept_between_rounds(body: Body) -> list[int]:
    kernel, seen, kept = body.kernel, set[int](), list[int]()
    for roots in _phases(kernel):
        for at in reversed(kernel.needed(roots, kept)):
            kind = kernel.ops[at].kind
            costly = kind in ELEMENTWISE and ELEMENTWISE[kind].cost >= KEPT_COST and at in body.varying
            if costly and at in seen and kernel.is_inner(at) and at in kernel.needed(roots, kept):
                kept.append(at)
        seen.update(kernel.needed(roots, kept))
    return kept


def _write_rounds(body: Body, loads: list[int], kept: list[int], early: Sequence[int] = ()) -> None:
    """The members that `fw::folding` calls. `Row` holds the folds, and all else that the inner axes do not change.

    That includes the `early` loads, which a later round would otherwise wait for.
    """
    kernel, ops, out = body.kernel, body.kernel.ops, body.out
    phases = _phases(kernel)
    used = {at for roots in (*phases, early) for at in roots} | {
        a for at, op in enumerate(ops) if kernel.is_inner(at) for a in op.operands
    }
    members = [
        at
        for at, op in enumerate(ops)
        if op.kind in FOLDS or (at in used and not kernel.is_inner(at) and op.kind != "number")
    ]
    names = {at: f"row.v{at}" + "[l]" * (at in body.varying) for at in members}

    def known(rounds: int) -> dict[int, str]:
        return {at: name for at, name in names.items() if kernel.depths[at] <= rounds}

    out.line(f"static constexpr int lanes = {body.lanes.width}, rounds = {len(kernel.rounds)};")
    out.line(f"static constexpr bool ragged = {str(body.lanes.ragged).lower()};")
    out.line(f"static constexpr bool stores_inner = {str(bool(phases[-1])).lower()};")
    out.line(f"static constexpr bool checks_indices = {str(bool(kernel.find('checked'))).lower()};")
    body.getter("length", product(kernel.inner))
    body.placer("place_inner", range(len(kernel.outer), len(kernel.extents)))
    out.line()
    with out.block("struct Row", ";"):
        for at in members:
            out.line(f"{held_type(ops[at].dtype)} v{at}{'[lanes]' * (at in body.varying)};")
    row_width = body.lanes.width if body.lanes.axis < len(kernel.outer) else 1
    extra = [f"{held_type(ops[at].dtype)} v{at}[V];" for at in kept]
    held = body.fetcher(loads, known(0), extra, ", const Row& row")

    for number, folds in enumerate([*kernel.rounds, []]):
        derived = [at for at in members if kernel.depths[at] == number and ops[at].kind not in FOLDS]
        with body.method(f"void begin(fw::Round<{number}>, Row& row, const Point& at)"):
            out.line(f"constexpr int V = {row_width};")
            with body.compute(derived, {at: name for at, name in known(number).items() if at not in derived}) as values:
                for at in derived:
                    out.line(f"{names[at]} = {values[at]};")
                for at in folds:
                    start = repr(identity(ops[at].kind, ops[at].dtype))
                    out.line(f"{names[at]} = {literal(start, ops[at].dtype)};")
        if not folds:
            break
        with (
            body.method(f"void fold(fw::Round<{number}>, Held<V>& held, Row& row, const Point& at)", vector=True),
            body.compute(phases[number], known(number) | held) as values,
        ):
            for at in folds:
                step = f"fw::{REDUCTIONS.get(ops[at].kind, 'fma')}"
                out.line(f"{names[at]} = {step}({', '.join(values[arg] for arg in ops[at].args)}, {names[at]});")
            for at in kept:
                if at in values and at not in held:
                    held[at] = f"held.v{at}[l]"
                    out.line(f"{held[at]} = {values[at]};")
        body.each_fold(number, folds)

    with body.method("void store(const Held<V>& held, const Row& row, const Point& at)", vector=True):
        if inner := [at for at in kernel.stores if kernel.is_inner(at)]:
            body.store(inner, names | held)
    with body.method("void store_outer(const Row& row, const Point& at)"):
        if outer := [at for at in kernel.stores if not kernel.is_inner(at)]:
            out.line(f"constexpr int V = {row_width};")
            body.store(outer, names)
