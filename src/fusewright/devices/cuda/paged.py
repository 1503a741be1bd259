"""Paged attention: a launch that appends to the cache, one that attends, and one that sums any splits of the keys."""

from math import gcd
from typing import NamedTuple

from fusewright.devices.cuda.card import Card
from fusewright.devices.paged import POINTERS, Constants, Paged, declarations
from fusewright.fusion.scheduler import Launch

THREADS = 128
# Up to this many rows for the average sequence, a batch is bound by memory and gets the decode tiling.
MAX_DECODE_ROWS = 32
MAX_SPLITS, MIN_SPLIT_KEYS = 32, 128
# The driver keeps this much shared memory for each block.
RESERVED_BYTES = 1024


class Tiling(NamedTuple):
    """See paged_tiled.cuh."""

    teams: int
    sets: int
    slices: int
    keys: int
    stages: int

    @property
    def rows(self) -> int:
        return 16 * self.sets * self.teams

    def shared_bytes(self, c: Constants) -> int:
        pitch = -(-c.depth // (16 * self.slices)) * 16 * self.slices + 8
        scores = 4 * self.rows * self.keys * self.slices * (self.slices > 1)
        return 2 * pitch * (self.rows + self.stages * self.keys * (2 - c.latent)) + scores


# By the widest values that they serve: the tilings for decode and for prefill, each with smaller ones for cards that
# have less shared memory.
TILINGS = {
    64: ([Tiling(1, 1, 1, 32, 2)], [Tiling(4, 2, 1, 64, 2)]),
    128: ([Tiling(1, 1, 1, 32, 3)], [Tiling(4, 2, 1, 48, 2)]),
    256: ([Tiling(1, 1, 2, 32, 2)], [Tiling(2, 1, 2, 32, 2)]),
    512: ([Tiling(1, 1, 4, 32, 2), Tiling(1, 1, 4, 16, 2)], [Tiling(2, 1, 4, 32, 2), Tiling(1, 1, 4, 16, 2)]),
}


def paged_attention(problem: Paged, card: Card) -> list[Launch]:
    """Kernels that this batch does not need get no blocks. They are compiled all the same, so no later batch waits."""
    c = problem.constants
    outputs = problem.tokens * c.heads * c.group
    append = _launch(problem, "append", [THREADS], problem.tokens, THREADS)
    if not (tilings := _tilings(c, card)):
        return [append, _launch(problem, "scalar", [], outputs, 32)]
    rows = problem.tokens * c.group
    chosen = tilings[rows > MAX_DECODE_ROWS * problem.sequences]
    launches, splits = [append], 1
    for tiling in dict.fromkeys(tilings):
        slack, shared = tiling.rows - gcd(tiling.rows, c.group), tiling.shared_bytes(c)
        blocks = (rows + slack * problem.sequences) // tiling.rows * c.heads * (tiling == chosen)
        if blocks:
            room = card.multiprocessors * ((card.shared_memory + RESERVED_BYTES) // (shared + RESERVED_BYTES))
            splits = max(min(room // blocks, problem.max_pages * c.page_size // MIN_SPLIT_KEYS, MAX_SPLITS), 1)
        threads = 32 * tiling.teams * tiling.slices
        launches.append(_launch(problem, "tiled", [*tiling, slack], blocks * splits, threads, shared, splits))
    combine = _launch(problem, "combine", [THREADS], outputs * (splits > 1), THREADS, splits=splits)
    return [*launches, combine._replace(scratch=outputs * splits * (c.width + 2) * 4 * (splits > 1))]


def _tilings(c: Constants, card: Card) -> list[Tiling]:
    """For decode and for prefill, or none if the tensor cores cannot be used."""
    if c.dtypes[0].itemsize != 2 or not c.aligned:
        return []
    options = next((both for width, both in TILINGS.items() if c.width <= width), ())
    fitting = [[tiling for tiling in each if tiling.shared_bytes(c) <= card.shared_memory] for each in options]
    return [each[0] for each in fitting] if all(fitting) else []


def _launch(
    problem: Paged, kind: str, parameters: list[int], blocks: int, threads: int, shared: int = 0, splits: int = 1
) -> Launch:
    name, header = f"fw_paged_{kind}", "paged_tiled.cuh" if kind == "tiled" else "paged.cuh"
    source = (
        f'#include "{header}"\n\n{declarations(problem.constants)}\n'
        f'extern "C" __global__ void __launch_bounds__({threads}, 1) {name}(const __grid_constant__ Args a) {{\n'
        f"  fw::paged_{kind}<{', '.join(map(str, parameters))}>(a);\n}}\n"
    )
    return Launch("paged", name, source, POINTERS, problem.values(splits), (blocks, threads, 1, shared))
