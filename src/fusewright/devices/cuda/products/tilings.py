"""When the tiled template is used, and with which tiles."""

import math
from collections.abc import Sequence

import torch

from fusewright import heuristics
from fusewright.heuristics import LIBRARY, Candidate, Problem, Tiling
from fusewright.ir.product import Side
from fusewright.ir.sizes import Size, ceil_div, hint
from fusewright.plan.assumptions import Assumptions
from fusewright.plan.target import Question

DTYPES = (torch.bfloat16, torch.float16)
# The smallest tile that leaves every block just one finishes soonest. The first two leave half of shared memory to the
# next kernel, which then loads its weights while this one runs.
ONE_WAVE = (
    Tiling(64, 32, stages=8),
    Tiling(64, 64, stages=6),
    Tiling(128, 64, team=2),
    Tiling(128, 128, team=2),
    Tiling(128, 192, team=2, cluster=2),
    Tiling(128, 256, team=2, cluster=2),
)
# Two teams hide an epilogue. One team on a tile twice the size loads less, which counts for more when K is long.
MANY_WAVES = (Tiling(128, 128, teams=2, cluster=2), Tiling(64, 256, teams=2, cluster=2), *ONE_WAVE[:-3:-1])
# For results that would leave half of those tiles empty.
NARROW = (Tiling(128, 32, teams=2), Tiling(128, 64, teams=2))
# Where the epilogue is most of the work, as after a 1x1 convolution, small tiles leave it the most registers.
SHORT_SUMS, MAX_SHORT_SUM = Tiling(64, 128, teams=2), 512
# A convolution's windows take longer to copy than its weights, so a small tile should be wide. Where the result is too
# narrow for a large one, a tall tile at least loads the weights half as often.
FEW_WINDOWS, TALL = Tiling(64, 128), (Tiling(256, 64, team=2), Tiling(256, 128, team=2))
# With fewer channels, most of a stage is empty.
MIN_CONVOLUTION_DEPTH = 64
# For quantized weights, which each tile decodes again. The first that leaves every block just one tile is used.
DECODING = (Tiling(128, 64, team=2), Tiling(128, 128, team=2), Tiling(256, 128, team=2))
# Two partners each have half of a tile's columns.
PAIRED_COLUMNS = (64, 128, 256)
# A cluster takes two rows of tiles. With an odd number of rows up to this, its idle half costs more than it saves.
MAX_ODD_TILE_ROWS = 5
# Where sizes vary, that number may be odd or even. This tiling has no cluster, and loses little when it is even.
ANY_ROWS = Tiling(128, 128, teams=2)
MAX_SHALLOW_DEPTH, MIN_WIDE_WAVES = 2048, 8

# Alone, the template is a little slower than cuBLAS. It wins in the following cases.
# With this few elements in a tile and in the left operand the time is mostly latency, of which we hide a part: the
# right operand, if it is a weight, loads while the previous kernel runs. A batch of matrices is rarely one.
MAX_SMALL_TILE, MAX_SMALL_LEFT = 128 * 64, 1 << 20
# An activation on a result that L2 cannot keep costs cuBLAS a trip through memory. Elements of the result, and the
# share of all waves' tiles that they must fill.
LARGE_RESULTS = ((1 << 23, 0.95), (1 << 24, 0.88))
# Two partners save two launches as well, so they need only fill this share of several waves.
PAIRED_SHARE = 0.7
# At each new size, cuBLAS takes the host as long as the card needs for thousands of rows by a weight this small. Three
# tilings then cover all sizes, with few compilations.
MAX_DYNAMIC_WEIGHT = 1 << 22


def why_not_tiled(question: Question, capability: tuple[int, int]) -> str | None:
    product = question.product
    if capability != (9, 0) or question.dtype not in DTYPES:
        return "tiles need Hopper and 16-bit floats"
    if hint(product.m) <= 1 or not (_can_map(product.left) and _can_map(product.right)):
        return "the copy engine cannot read an operand"
    return None


def _can_map(side: Side) -> bool:
    """Whether the copy engine can read it, if its buffer is aligned. Any other is read several times more slowly."""
    (read,) = side.reads
    steps = [hint(read.strides[axis]) for axis in sorted(side.axes)]
    if len(steps) < 2 or 1 not in steps[-2:]:
        return False
    steps.remove(1)
    return all(step >= 0 and step % 8 == 0 for step in (*steps, hint(read.offset)))


@heuristics.register("tiled", device="sm_90")
def _hopper(problem: Problem) -> list[Candidate]:
    is_plain = problem.batch == 1 and not problem.convolution
    if problem.dynamic and is_plain and problem.n * problem.k <= MAX_DYNAMIC_WEIGHT:
        return [(ONE_WAVE[1], ONE_WAVE[3], _many_waves(problem.k <= MAX_SHALLOW_DEPTH)), LIBRARY]
    shape = problem.batch, problem.m, problem.n
    at_once = [tiling for tiling in ONE_WAVE if hint(_blocks(tiling, *shape)) <= problem.cores]
    special = [tiling for tiling in NARROW if problem.n <= tiling.columns][:1]
    if problem.paired:  # their epilogue is long, so two teams pay unless K is long and the waves are many
        at_once = [tiling for tiling in at_once if tiling.columns in PAIRED_COLUMNS[:2]]
        tile_rows = math.ceil(problem.m / MANY_WAVES[0].rows)
        special = [MANY_WAVES[0]]
        if tile_rows <= MAX_ODD_TILE_ROWS and (problem.dynamic or tile_rows % 2):
            special = [ANY_ROWS if problem.dynamic else ONE_WAVE[3]]
        if problem.k >= MAX_SHALLOW_DEPTH and hint(_blocks(ONE_WAVE[-1], *shape)) >= MIN_WIDE_WAVES * problem.cores:
            special = [ONE_WAVE[-1]]
    elif problem.convolution and problem.k > MAX_SHORT_SUM:
        at_once = [FEW_WINDOWS if tiling == ONE_WAVE[2] and not special else tiling for tiling in at_once]
        if 2 * _waves(TALL[1], problem) <= _waves(ONE_WAVE[3], problem):
            special = [tiling for tiling in TALL if problem.n <= tiling.columns < 2 * problem.n] or special
    elif problem.convolution and not special and not (at_once and problem.k > problem.n):
        at_once, special = [], [SHORT_SUMS]
    waves = dict.fromkeys([*at_once, *special, _many_waves(problem.k <= MAX_SHALLOW_DEPTH), *MANY_WAVES])
    tilings = at_once[:3] if len(at_once) >= 3 else list(waves)
    return [*tilings, LIBRARY] if _wins(problem, tilings[0]) else [LIBRARY, *tilings]


def _wins(problem: Problem, tiling: Tiling) -> bool:
    blocks, elements = hint(_blocks(tiling, problem.batch, problem.m, problem.n)), problem.batch * problem.m * problem.n
    room = _waves(tiling, problem) * problem.cores * tiling.rows * tiling.columns
    if problem.siblings:  # alone, each would take smaller tiles and load more, or would leave the card half empty
        return blocks <= problem.cores and tiling in ONE_WAVE[2:4]
    if problem.convolution:  # the epilogue saves a pass over the result
        return problem.k >= MIN_CONVOLUTION_DEPTH and (problem.activation or problem.batch > 1)
    if blocks > problem.cores:
        shares = [(0, PAIRED_SHARE)] if problem.paired else LARGE_RESULTS
        return problem.activation and any(elements >= max(least, share * room) for least, share in shares)
    if 2 * blocks <= problem.cores and 2 * problem.k > MAX_SHALLOW_DEPTH:  # cuBLAS splits K
        return False
    small = tiling.rows * tiling.columns <= MAX_SMALL_TILE and problem.m * problem.k <= MAX_SMALL_LEFT
    return problem.paired or (small and problem.batch == 1 and not problem.dynamic and problem.k <= MAX_SHALLOW_DEPTH)


def by_size(tilings: Sequence[Tiling], batch: Size, m: Size, n: Size, cores: int, sizes: Assumptions) -> Tiling:
    return next((x for x in tilings[:-1] if sizes.at_most(_blocks(x, batch, m, n), cores)), tilings[-1])


def every_tiling(k: Size, sizes: Assumptions) -> tuple[Tiling, ...]:
    return (*ONE_WAVE, _many_waves(sizes.at_most(k, MAX_SHALLOW_DEPTH)))


def _many_waves(is_shallow: bool) -> Tiling:
    return MANY_WAVES[0] if is_shallow else ONE_WAVE[-1]


def _waves(tiling: Tiling, problem: Problem) -> int:
    return math.ceil(hint(_blocks(tiling, problem.batch, problem.m, problem.n)) / problem.cores)


def _blocks(tiling: Tiling, batch: Size, m: Size, n: Size) -> Size:
    return batch * ceil_div(m, tiling.rows * tiling.cluster) * tiling.cluster * ceil_div(n, tiling.columns)
