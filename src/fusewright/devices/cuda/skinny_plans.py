"""How the template for few rows cuts a product into blocks. The tables were measured on an H100."""

from typing import NamedTuple

from fusewright.devices.cuda.card import Card
from fusewright.fusion.scheduler import Assumptions
from fusewright.ir.sizes import Size, ceil_div, maximum


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int  # in bytes, as is every length along K here
    stages: int
    across: int  # warps side by side
    deep: int  # warps along K
    resident: int = 1  # the blocks for each multiprocessor that a split aims at
    down: int = 1  # warps one below the other

    def halved(self) -> "Tiling":
        """With half the columns and as many warps."""
        across = min(self.across, self.columns // 32)
        return self._replace(columns=self.columns // 2, across=across, deep=self.deep * self.across // across)


# By rows, and then by the most columns for each multiprocessor. Narrow tiles fill the card sooner, and wide ones read
# the rows less often. One block for each multiprocessor with a deep ring is best where the columns allow just that.
# Otherwise all blocks should be resident at once, since a second wave of a few leaves memory idle.
TILINGS: dict[int, dict[int | None, Tiling]] = {
    8: {
        32: Tiling(8, 32, 256, 4, 2, 2, resident=4),
        64: Tiling(8, 32, 256, 3, 2, 2, resident=3),
        None: Tiling(8, 32, 256, 4, 2, 2, resident=4),
    },
    16: {
        24: Tiling(16, 32, 256, 3, 2, 2, resident=4),
        32: Tiling(16, 32, 512, 6, 2, 4),
        48: Tiling(16, 64, 256, 3, 4, 1, resident=2),
        64: Tiling(16, 64, 256, 4, 4, 2),
        None: Tiling(16, 64, 256, 3, 4, 1, resident=2),
    },
    32: {
        16: Tiling(32, 32, 256, 4, 2, 4),
        32: Tiling(32, 32, 512, 4, 2, 4),
        128: Tiling(32, 32, 256, 3, 2, 2, resident=3),
        192: Tiling(32, 64, 256, 3, 4, 1, resident=2),
        None: Tiling(32, 64, 256, 4, 4, 2),
    },
    64: {16: Tiling(32, 32, 256, 4, 2, 4), None: Tiling(64, 64, 256, 3, 4, 2)},
}
# Clusters cannot fill the card with so few columns for each multiprocessor, and from this K on a second launch pays.
MAX_GROUPED_COLUMNS, MIN_GROUPED_DEPTH = 4, 1 << 15
GROUPED_TILINGS = {
    8: Tiling(8, 32, 512, 4, 2, 4),
    16: Tiling(16, 32, 512, 4, 2, 4),
    32: Tiling(32, 32, 256, 3, 2, 2),
    64: Tiling(64, 64, 256, 4, 2, 4),
}
# With more rows, by the bytes of an element: the first of these that fills the card. It is bound by arithmetic, and is
# not split. Float32 needs more registers for each sum.
_WIDE, _SQUARE = Tiling(64, 128, 128, 3, 4, 1), Tiling(64, 64, 128, 4, 2, 1, down=2)
LARGE_TILINGS = {1: (_SQUARE,), 2: (_WIDE, _SQUARE), 4: (_SQUARE,)}
MAX_CLUSTER = 8
# Each block of a split has at least this much of K.
MIN_SHARE = 768


class Plan(NamedTuple):
    tiling: Tiling
    cluster: int = 1
    groups: Size | None = None  # whose sums a second launch adds


def plan(rows: Size, columns: Size, depth: Size, itemsize: int, copied: bool, sizes: Assumptions, card: Card) -> Plan:
    """`columns` counts those of every product in the launch. Operands that are not `copied` pass through registers."""
    bucket, cores = sizes.bucket(rows, list(TILINGS)), card.multiprocessors
    depth *= itemsize

    def tiles(tiling: Tiling) -> Size:
        return ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)

    if not sizes.at_most(rows, bucket):
        if large := next((own for own in LARGE_TILINGS[itemsize] if sizes.at_most(2 * cores, 3 * tiles(own))), None):
            return Plan(large)
        bucket = 32
    if sizes.at_most(MIN_GROUPED_DEPTH, depth) and sizes.at_most(columns, MAX_GROUPED_COLUMNS * cores):
        tiling = GROUPED_TILINGS[bucket]
        steps, most = ceil_div(depth, tiling.depth), maximum(cores // maximum(tiles(tiling), 1), 1)
        return Plan(tiling, groups=ceil_div(steps, maximum(ceil_div(steps, most), 1)))
    # Only asynchronous copies keep a ring full. Otherwise it takes many small blocks to hide the latency.
    choices = TILINGS[bucket].items()
    tiling = next(own for most, own in choices if most is None or not copied or sizes.at_most(columns, most * cores))
    slots, cluster = tiling.resident * cores * (1 if copied or tiling.resident > 1 else 2), 1
    while (
        cluster < min(card.largest_cluster, MAX_CLUSTER)
        and sizes.at_most(2 * cluster * MIN_SHARE, depth)
        and sizes.at_most(2 * cluster * tiles(tiling), slots)
    ):
        cluster *= 2
    return Plan(tiling, cluster)
