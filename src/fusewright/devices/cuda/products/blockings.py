"""How the template for few rows cuts a product into blocks. The tables were measured on an H100."""

from typing import NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.ir.sizes import Size, ceil_div, maximum
from fusewright.plan.assumptions import Assumptions


class Blocking(NamedTuple):
    rows: int
    columns: int
    depth: int  # in bytes, as is every length along K here
    stages: int
    across: int  # warps side by side
    deep: int  # warps along K
    resident: int = 1  # the blocks for each multiprocessor that a split aims at
    down: int = 1  # warps one below the other

    def halved(self) -> "Blocking":
        """With half the columns and as many warps."""
        across = min(self.across, self.columns // 32)
        return self._replace(columns=self.columns // 2, across=across, deep=self.deep * self.across // across)


# By rows, and then by the most columns for each multiprocessor. Narrow tiles fill the card sooner, and wide ones read
# the rows less often. One block for each multiprocessor with a deep ring is best where the columns allow just that.
# Otherwise all blocks should be resident at once, since a second wave of a few leaves memory idle.
BLOCKINGS: dict[int, dict[int | None, Blocking]] = {
    8: {
        32: Blocking(8, 32, 256, 4, 2, 2, resident=4),
        64: Blocking(8, 32, 256, 3, 2, 2, resident=3),
        None: Blocking(8, 32, 256, 4, 2, 2, resident=4),
    },
    16: {
        24: Blocking(16, 32, 256, 3, 2, 2, resident=4),
        32: Blocking(16, 32, 512, 6, 2, 4),
        48: Blocking(16, 64, 256, 3, 4, 1, resident=2),
        64: Blocking(16, 64, 256, 4, 4, 2),
        None: Blocking(16, 64, 256, 3, 4, 1, resident=2),
    },
    32: {
        16: Blocking(32, 32, 256, 4, 2, 4),
        32: Blocking(32, 32, 512, 4, 2, 4),
        128: Blocking(32, 32, 256, 3, 2, 2, resident=3),
        192: Blocking(32, 64, 256, 3, 4, 1, resident=2),
        None: Blocking(32, 64, 256, 4, 4, 2),
    },
    64: {16: Blocking(32, 32, 256, 4, 2, 4), None: Blocking(64, 64, 256, 3, 4, 2)},
}
# Clusters cannot fill the card with so few columns for each multiprocessor, and from this K on a second launch pays.
MAX_GROUPED_COLUMNS, MIN_GROUPED_DEPTH = 4, 1 << 15
GROUPED_BLOCKINGS = {
    8: Blocking(8, 32, 512, 4, 2, 4),
    16: Blocking(16, 32, 512, 4, 2, 4),
    32: Blocking(32, 32, 256, 3, 2, 2),
    64: Blocking(64, 64, 256, 4, 2, 4),
}
# With more rows, by the bytes of an element: the first of these that fills the card. It is bound by arithmetic, and is
# not split. Float32 needs more registers for each sum.
_WIDE, _SQUARE = Blocking(64, 128, 128, 3, 4, 1), Blocking(64, 64, 128, 4, 2, 1, down=2)
LARGE_BLOCKINGS = {1: (_SQUARE,), 2: (_WIDE, _SQUARE), 4: (_SQUARE,)}
MAX_CLUSTER = 8
# Each block of a split has at least this much of K.
MIN_SHARE = 768


class Division(NamedTuple):
    blocking: Blocking
    cluster: int = 1
    groups: Size | None = None  # whose sums a second launch adds


def divide_work(
    rows: Size, columns: Size, depth: Size, itemsize: int, copied: bool, sizes: Assumptions, card: Card
) -> Division:
    """`columns` counts those of every product in the launch. Operands that are not `copied` pass through registers."""
    bucket, cores = sizes.bucket(rows, list(BLOCKINGS)), card.multiprocessors
    depth *= itemsize

    def tiles(blocking: Blocking) -> Size:
        return ceil_div(rows, blocking.rows) * ceil_div(columns, blocking.columns)

    if not sizes.at_most(rows, bucket):
        if large := next((own for own in LARGE_BLOCKINGS[itemsize] if sizes.at_most(2 * cores, 3 * tiles(own))), None):
            return Division(large)
        bucket = 32
    if sizes.at_most(MIN_GROUPED_DEPTH, depth) and sizes.at_most(columns, MAX_GROUPED_COLUMNS * cores):
        blocking = GROUPED_BLOCKINGS[bucket]
        steps, most = ceil_div(depth, blocking.depth), maximum(cores // maximum(tiles(blocking), 1), 1)
        return Division(blocking, groups=ceil_div(steps, maximum(ceil_div(steps, most), 1)))
    # Only asynchronous copies keep a ring full. Otherwise it takes many small blocks to hide the latency.
    choices = BLOCKINGS[bucket].items()
    blocking = next(own for most, own in choices if most is None or not copied or sizes.at_most(columns, most * cores))
    slots, cluster = blocking.resident * cores * (1 if copied or blocking.resident > 1 else 2), 1
    while (
        cluster < min(card.largest_cluster, MAX_CLUSTER)
        and sizes.at_most(2 * cluster * MIN_SHARE, depth)
        and sizes.at_most(2 * cluster * tiles(blocking), slots)
    ):
        cluster *= 2
    return Division(blocking, cluster)


# For quantized weights, by rows. The rows are then a large part of what a block reads, so tiles are wide.
QUANTIZED_BLOCKINGS = {
    8: Blocking(8, 64, 1024, 3, 2, 4),
    16: Blocking(16, 64, 1024, 3, 2, 4),
    32: Blocking(32, 64, 512, 3, 2, 2, resident=2),
    64: Blocking(64, 128, 512, 3, 4, 2),
}


def divide_quantized(
    rows: Size, columns: Size, depth: Size, codes: int, products: int, sizes: Assumptions, card: Card
) -> Division:
    """`codes` lie in 16 bits. `columns` counts those of every product in the launch."""
    blocking = QUANTIZED_BLOCKINGS[sizes.bucket(rows, list(QUANTIZED_BLOCKINGS))]
    if codes == 2:  # so that a stage stays as large, and one more fits
        blocking = blocking._replace(depth=blocking.depth // 2, stages=blocking.stages + 1)
    tiles, cluster = ceil_div(rows, blocking.rows) * ceil_div(columns, blocking.columns), 1
    # The blocks of a cluster collect their sums beside the stages, of which there must be two.
    stage = blocking.depth * (blocking.rows + blocking.columns // codes)
    has_room = 2 * stage + 4 * blocking.deep * blocking.rows * blocking.columns < card.shared_memory
    while (
        has_room
        and cluster < min(card.largest_cluster, MAX_CLUSTER)
        and sizes.at_most(2 * cluster * MIN_SHARE, 2 * depth)
        and sizes.at_most(2 * cluster * tiles, blocking.resident * card.multiprocessors)
    ):
        cluster *= 2
    return Division(blocking._replace(columns=blocking.columns // 2) if products > 1 else blocking, cluster)
