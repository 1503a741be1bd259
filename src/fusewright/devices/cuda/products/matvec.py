"""Products of a matrix and a vector. Every block computes the vector, with its reductions, for itself.

A block's share of the matrix fits its registers, and is on its way before the previous kernel has ended.
"""

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.operands import write_epilogue, write_fetcher
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, Lanes
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import held_type, literal
from fusewright.fusion.groups import row_indices
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.fusion.product import ancestors, find_product
from fusewright.ir.primitives import REDUCTIONS, identity
from fusewright.ir.product import Product, Read
from fusewright.ir.sizes import Size, ceil_div, product
from fusewright.plan.assumptions import Assumptions, Refusal

# Threads, and vectors along K for each. The first that covers K is used.
TEAMS = ((32, 1), (64, 1), (96, 1), (128, 1), (192, 1), (256, 1), (192, 2), (512, 1), (384, 2), (512, 2), (512, 4))
# The matrix loads that a thread has in flight.
LOADS = 8
# Registers leave room for this many, so that the next kernel's blocks arrive early.
RESIDENT_THREADS = 1024

# Where the matrix is contiguous along N: a block's threads, and how many of them read one stretch of memory. The
# longest stretch that leaves enough blocks is used.
COLUMN_THREADS, SIDE_BY_SIDE = 256, (16, 8, 4)
# A block's sums pass through static shared memory.
MAX_SUMS = 512
# A cluster shares out K while the card is not full, or while a block's part of the vector is longer than this.
MAX_CLUSTER, LONG_SHARE = 8, 8192
WIDEST_VECTOR = ACCESS_BYTES  # in elements


def matvec(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    found = find_product(kernel)
    if isinstance(found, Refusal):
        return found
    loads = found.streams(found.right, found.columns[-1:])
    if not loads:
        return Refusal("its matrix is not in memory")
    if loads[0].strides[-1] != 1 and loads[0].strides[found.columns[-1]] == 1:
        return _along_columns(kernel, found, loads, sizes, card)
    return _along_depth(kernel, found, loads, sizes)


def _lanes(kernel: Kernel, axis: int, loads: list[Read], sizes: Assumptions) -> Lanes:
    width = ACCESS_BYTES // max((load.dtype.itemsize for load in loads), default=ACCESS_BYTES)
    while not sizes.divides(width, kernel.extents[axis]):
        width //= 2
    return Lanes(axis, width)


def _team(vectors: Size, sizes: Assumptions) -> tuple[int, int, bool]:
    """Threads, vectors for each, and whether that covers all of them."""
    threads, chunks = next((team for team in TEAMS if sizes.at_most(vectors, team[0] * team[1])), TEAMS[-1])
    return threads, chunks, sizes.at_most(vectors, threads * chunks)


def _along_depth(kernel: Kernel, found: Product, loads: list[Read], sizes: Assumptions) -> Part:
    body = Body(kernel, _lanes(kernel, len(kernel.extents) - 1, loads, sizes), sizes)
    threads, chunks, holds = _team(product(kernel.inner) // body.lanes.width, sizes)
    columns = 1 << max(LOADS // (chunks * len(loads)), 1).bit_length() - 1
    tiles = write_tiles(body, found, columns)
    known = write_vector(body, found)
    _write_matrix(body, found, loads, known, "x[{}][l]", "sums[{}][0]")
    write_epilogue(body, found, known, ", const Row& row")
    template = f"fw::matvec<{threads}, {chunks}, {str(holds).lower()}, {columns}>"
    resident = _resident(threads, chunks, body)
    made = part("matvec", template, body, tiles, threads, blocks_per_multiprocessor=resident, brief=True)
    return made._replace(static_bytes=static_bytes(kernel, threads, threads // 32 * columns))


def static_bytes(kernel: Kernel, threads: int, slots: int) -> int:
    """Each product has `slots` partial sums, and each other reduction has a partial result for each warp."""
    return 4 * slots * len(kernel.find("matmul")) + 8 * (threads // 32) * len(kernel.find(*REDUCTIONS))


def _resident(threads: int, chunks: int, body: Body) -> int:
    if chunks > 2 or body.lanes.width > 8:
        return 1
    # Two pieces of a vector with a long prologue need more than 64 registers.
    return max(RESIDENT_THREADS // (threads if chunks == 1 else max(threads, 256)), 1)


def _along_columns(kernel: Kernel, found: Product, loads: list[Read], sizes: Assumptions, card: Card) -> Part | Refusal:
    depth, lanes = product(kernel.inner), _lanes(kernel, found.columns[-1], loads, sizes)
    if not (sides := [side for side in SIDE_BY_SIDE if side * lanes.width * len(found.right.positions) <= MAX_SUMS]):
        return Refusal("it has too many products")
    most_blocks = product(kernel.outer) // lanes.width * min(card.largest_cluster, MAX_CLUSTER)
    side = next((side for side in sides if sizes.at_most(3 * card.multiprocessors * side, 2 * most_blocks)), sides[-1])
    inner = len(kernel.extents) - 1
    body = Body(kernel, _lanes(kernel, inner, found.streams(found.left), sizes), sizes)
    tiles = write_tiles(body, found, side * lanes.width)
    in_flight = max(LOADS // len(loads), 1)
    reach = COLUMN_THREADS // side * in_flight
    cluster = 1
    while cluster < min(card.largest_cluster, MAX_CLUSTER) and not sizes.at_most(depth, cluster * reach):
        if sizes.at_most(depth, cluster * LONG_SHARE) and sizes.at_most(2 * card.multiprocessors, tiles * cluster):
            break
        cluster *= 2
    share = ceil_div(depth, cluster * WIDEST_VECTOR) * WIDEST_VECTOR
    shared = 4 * share * len(set(found.left.positions))
    static = static_bytes(kernel, COLUMN_THREADS, (COLUMN_THREADS // 32 + cluster) * side * lanes.width)
    if not sizes.at_most(shared, min(card.shared_memory * 3 // 4, card.shared_memory - static)):
        return Refusal("its vector does not fit in shared memory")
    chunks = sizes.bucket(ceil_div(depth, COLUMN_THREADS * body.lanes.width), (1, 2, 4))
    holds = sizes.at_most(depth, chunks * COLUMN_THREADS * body.lanes.width)

    known = write_vector(body, found)
    body.getter("share", share)
    body.use_lanes(lanes)
    _write_matrix(body, found, loads, known, "x[{}][0]", "sums[{}][l]")
    write_epilogue(body, found, known, ", const Row& row")
    shape = f"{COLUMN_THREADS}, {chunks}, {str(holds).lower()}, {side}, {in_flight}, {cluster}"
    template = f"fw::matvec_by_columns<{shape}>"
    made = part("matvec", template, body, tiles * cluster, COLUMN_THREADS, cluster=cluster, shared_bytes=shared)
    return made._replace(static_bytes=static, brief=True)


def write_tiles(body: Body, found: Product, columns: int) -> Size:
    """A tile is some neighbours along the last axis of N. Gives the number of tiles."""
    outer, axis = body.kernel.outer, found.columns[-1]
    # Tiles that read the same part of the matrix run side by side.
    axes = [*found.batch, *found.columns, *found.rows]
    extents = [ceil_div(outer[at], columns) if at == axis else outer[at] for at in axes]
    body.out.line(f"static constexpr int column_axis = {axis}, products = {len(found.right.positions)};")
    body.getter("columns", outer[axis])
    body.placer("place_tile", axes, extents)
    return product(extents)


def _choices(kernel: Kernel, found: Product) -> list[int]:
    """The indices that choose a tile's matrix, such as an expert's. They are loaded once, and not for each column."""
    indices = row_indices(kernel, found.right.positions, frozenset(range(len(kernel.outer))) - {found.columns[-1]})
    waits = [any(kernel.ops[at].kind in FOLDS for at in ancestors(kernel, [index])) for index in indices]
    return [at for at, late in zip(indices, waits, strict=True) if not late]


def write_vector(body: Body, found: Product) -> dict[int, str]:
    """The members that `fw::VectorShare` calls. Gives the names of the reductions in `row`."""
    kernel, ops, out = body.kernel, body.kernel.ops, body.out
    rounds = [plain for folds in kernel.rounds if (plain := [at for at in folds if ops[at].kind != "matmul"])]
    known = {at: f"row.v{at}" for folds in rounds for at in folds}
    lefts = list(dict.fromkeys(found.left.positions))
    out.line(f"static constexpr int vectors = {len(lefts)}, lanes = {body.lanes.width}, rounds = {len(rounds)};")
    body.getter("depth", product(kernel.inner))
    body.placer("place_inner", range(len(kernel.outer), len(kernel.extents)))
    out.line()
    with out.block("struct Row", ";"):
        for at in known:
            start = literal(repr(identity(ops[at].kind, ops[at].dtype)), ops[at].dtype)
            out.line(f"{held_type(ops[at].dtype)} v{at} = {start};")
        for at in _choices(kernel, found):
            out.line(f"fw::i64 v{at} = 0;")
    names = known | write_fetcher(body, "Vector", [*lefts, *(ops[at].args[0] for at in known)])

    for number, folds in enumerate(rounds):
        with body.method(f"void fold(fw::Round<{number}>, const Vector& held, Row& row, const Point& at)"):
            out.line("constexpr int V = lanes;")
            with body.compute([ops[at].args[0] for at in folds], names) as values:
                for at in folds:
                    out.line(f"{known[at]} = fw::{REDUCTIONS[ops[at].kind]}({values[ops[at].args[0]]}, {known[at]});")
        body.each_fold(number, folds)
    with body.method("void vector(float (&x)[vectors][lanes], const Vector& held, const Row& row, const Point& at)"):
        out.line("constexpr int V = lanes;")
        with body.compute(lefts, names) as values:
            for number, at in enumerate(lefts):
                out.line(f"x[{number}][l] = {values[at]};")
    return known


def _write_matrix(body: Body, found: Product, loads: list[Read], known: dict[int, str], x: str, total: str) -> None:
    """`x` and `total` spell a lane's element of a numbered vector, and its sum for a numbered product."""
    body.out.line(f"static constexpr int matrix_lanes = {body.lanes.width};")
    choices = _choices(body.kernel, found)
    with body.method("void choose(Row& row, const Point& at)"):
        names, _ = body.prepare(choices, {})
        for at in choices:
            body.out.line(f"row.v{at} = {names[at]};")
    held = write_fetcher(body, "Matrix", found.right.positions, [load.position for load in loads], choices)
    held |= {at: f"row.v{at}" for at in choices}
    lefts = list(dict.fromkeys(found.left.positions))
    body.out.line("\ntemplate <class Sums, class X>")
    with body.out.block(
        "FW_INLINE void multiply(Sums& sums, const X& x, const Matrix& held, const Row& row, const Point& at) const"
    ):
        body.out.line("constexpr int V = matrix_lanes;")
        with body.compute(found.right.positions, known | held) as values:
            for number, (left, right) in enumerate(zip(found.left.positions, found.right.positions, strict=True)):
                own = total.format(number)
                body.out.line(f"{own} = fw::fma({x.format(lefts.index(left))}, {values[right]}, {own});")
