"""Attention over a paged cache, as a device is asked for it. What it reads depends on data, so it is in no graph."""

import struct
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from fusewright.devices.render import C_TYPES
from fusewright.fusion.scheduler import SCRATCH

# q, q_rest, k, v, k_cache, v_cache, table, lengths, starts, output; then the partial results.
POINTERS = (*((0, operand) for operand in range(10)), SCRATCH)


class Constants(NamedTuple):
    """What a model fixes, and so is worth a compilation."""

    dtypes: tuple[torch.dtype, ...]  # of the elements, the table, the lengths and the starts
    heads: int  # of the cache
    group: int  # query heads for each
    k_width: int
    v_width: int
    page_size: int
    latent: bool  # see paged.h
    aligned: bool  # every row of elements begins and ends on a 16-byte boundary

    @property
    def depth(self) -> int:
        return self.k_width + self.v_width * self.latent

    @property
    def width(self) -> int:
        return self.k_width if self.latent else self.v_width


class Paged(NamedTuple):
    constants: Constants
    tokens: int
    sequences: int
    pages: int
    max_pages: int
    scale: float
    steps: tuple[int, ...]  # each operand's strides, short of the last for those that hold elements

    def values(self, splits: int = 1) -> tuple[int, ...]:
        (scale,) = struct.unpack("q", struct.pack("d", self.scale))
        return (self.tokens, self.sequences, self.pages, self.max_pages, splits, scale, *self.steps)


@cache
def declarations(constants: Constants) -> str:
    """The source of `Args`."""
    kinds = zip(("Element", "Page", "Length", "Start"), constants.dtypes, strict=True)
    lines = [f"using {name} = {C_TYPES[dtype]};" for name, dtype in kinds]
    lines += [
        f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"
        for name, value in zip(constants._fields[1:], constants[1:], strict=True)
    ]
    members = "".join(f"  {line}\n" for line in lines)
    return f"struct Constants {{\n{members}}};\n\n{Path(__file__).with_suffix('.h').read_text()}"
