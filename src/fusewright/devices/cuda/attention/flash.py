"""How flash.cuh cuts attention into blocks, over a paged cache or over plain tensors."""

from typing import NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.ir.sizes import Size, maximum, minimum

# The driver keeps this much shared memory for each block.
RESERVED_BYTES = 1024
MAX_SPLITS, MIN_SPLIT_KEYS = 32, 128


class Head(NamedTuple):
    depth: int
    width: int
    itemsize: int
    latent: bool = False


class Tiling(NamedTuple):
    """The arguments of the template."""

    teams: int
    sets: int
    slices: int
    keys: int
    stages: int

    @property
    def rows(self) -> int:
        return 16 * self.sets * self.teams

    @property
    def threads(self) -> int:
        return 32 * self.teams * self.slices

    def shared_bytes(self, head: Head) -> int:
        spans = ((head.depth, 32 // head.itemsize * self.slices), (head.width, 16 * self.slices))
        pitch = max(-(-size // unit) * unit for size, unit in spans) * head.itemsize + 16
        scores = 4 * self.rows * self.keys * self.slices * (self.slices > 1)
        return pitch * (self.rows + self.stages * self.keys * (2 - head.latent)) + scores

    def splits(self, head: Head, blocks: Size, keys: Size, card: Card) -> Size:
        """Into how many parts to split the keys, so that the card is full."""
        resident = (card.shared_memory + RESERVED_BYTES) // (self.shared_bytes(head) + RESERVED_BYTES)
        room = card.multiprocessors * resident // maximum(blocks, 1)
        return maximum(minimum(minimum(room, keys // MIN_SPLIT_KEYS), MAX_SPLITS), 1)


# By the bytes of an element and the widest values that they serve: the tilings for few rows and for many, each with
# smaller ones for cards that have less shared memory.
TILINGS = {
    2: {
        64: ([Tiling(1, 1, 1, 32, 2)], [Tiling(4, 2, 1, 64, 2), Tiling(2, 1, 1, 32, 2)]),
        128: ([Tiling(1, 1, 1, 32, 3), Tiling(1, 1, 1, 32, 2)], [Tiling(4, 2, 1, 48, 2), Tiling(2, 1, 1, 32, 2)]),
        256: ([Tiling(1, 1, 2, 32, 2)], [Tiling(2, 1, 2, 32, 2)]),
        512: ([Tiling(1, 1, 4, 32, 2), Tiling(1, 1, 4, 16, 2)], [Tiling(2, 1, 4, 32, 2), Tiling(1, 1, 4, 16, 2)]),
    },
    4: {
        128: ([Tiling(1, 1, 1, 16, 2)], [Tiling(4, 1, 1, 32, 2), Tiling(1, 1, 1, 16, 2)]),
        256: ([Tiling(1, 1, 2, 16, 2)], [Tiling(2, 1, 2, 32, 2), Tiling(1, 1, 2, 16, 2)]),
    },
}


def tilings(head: Head, card: Card) -> list[Tiling]:
    """For few rows and for many, or none if the head is too large."""
    options = next((both for width, both in TILINGS[head.itemsize].items() if head.width <= width), ())
    fitting = [[tiling for tiling in each if tiling.shared_bytes(head) <= card.shared_memory] for each in options]
    return [each[0] for each in fitting] if all(fitting) else []
