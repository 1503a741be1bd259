"""Paged attention: a launch that appends to the cache, one that attends, and one that sums any splits of the keys."""

from math import gcd

from fusewright.devices.cuda.attention.flash import Head, tilings
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.paged import POINTERS, Paged, declarations
from fusewright.fusion.geometry import Grid
from fusewright.fusion.scheduler import Launch
from fusewright.ir.sizes import hint

THREADS = 128
# Up to this many rows for the average sequence, a batch is bound by memory and gets the decode tiling.
MAX_DECODE_ROWS = 32


def paged_attention(problem: Paged, card: Card) -> list[Launch]:
    """Kernels that this batch does not need get no blocks. They are compiled all the same, so no later batch waits."""
    c = problem.constants
    outputs = problem.tokens * c.heads * c.group
    append = _launch(problem, "append", [THREADS], problem.tokens, THREADS)
    head = Head(c.depth, c.width, c.dtypes[0].itemsize, c.latent)
    if head.itemsize != 2 or not c.aligned or not (both := tilings(head, card)):
        return [append, _launch(problem, "scalar", [], outputs, 32)]
    rows = problem.tokens * c.group
    chosen = both[rows > MAX_DECODE_ROWS * problem.sequences]
    launches, splits = [append], 1
    for tiling in dict.fromkeys(both):
        slack, shared = tiling.rows - gcd(tiling.rows, c.group), tiling.shared_bytes(head)
        blocks = (rows + slack * problem.sequences) // tiling.rows * c.heads * (tiling == chosen)
        if blocks:
            splits = hint(tiling.splits(head, blocks, problem.max_pages * c.page_size, card))
        launches.append(_launch(problem, "tiled", [*tiling, slack], blocks * splits, tiling.threads, shared, splits))
    combine = _launch(problem, "combine", [THREADS], outputs * (splits > 1), THREADS, splits=splits)
    return [*launches, combine._replace(scratch=outputs * splits * (c.width + 2) * 4 * (splits > 1))]


def _launch(
    problem: Paged, kind: str, parameters: list[int], blocks: int, threads: int, shared: int = 0, splits: int = 1
) -> Launch:
    name, header = f"fw_paged_{kind}", "paged_tiled.cuh" if kind == "tiled" else "paged.cuh"
    source = (
        f'#include "{header}"\n\n{declarations(problem.constants)}\n'
        f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}(const __grid_constant__ Args a) {{\n'
        f"  fw::paged_{kind}<{', '.join(map(str, parameters))}>(a);\n}}\n"
    )
    return Launch("paged", name, source, POINTERS, problem.values(splits), Grid(blocks, threads, 1, shared))
