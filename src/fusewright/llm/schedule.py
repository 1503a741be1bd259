"""How large steps and caches are. Each new size is a compilation, so all come from short ladders."""

import os
from functools import cache
from typing import NamedTuple

import torch

PAGE_SIZE = 64
# A call starts with room for this many new tokens of each request at most. The cache grows if it needs more.
EXPECTED_NEW_TOKENS = 1024
# The pieces of a prompt for a model with recurrent layers that cannot be padded. What is left goes token by token.
RECURRENT_PIECES = (8, 64, 256)
# A call with more prompt tokens than this saves enough time with `Pace.long_piece` to be worth compiling it.
LONG_CALL = 4096
# A cache of up to this size is kept for the next call. A larger one is given back, since the user may need the memory.
KEPT_BYTES = 4 << 30


class Pace(NamedTuple):
    pieces: tuple[int, ...]  # the numbers of tokens to which a step with prompts is padded
    long_piece: int
    step_cost: int  # reading the weights once takes as long as computing this many tokens
    least_cache: int  # in tokens
    most_running: int  # requests of `generate_batch`
    steps_ahead: int  # how many steps the host queues before it waits for a token
    patience: int  # a decode step for fewer rows is compiled once this many steps could have used it


_PACES = {
    # Below 128 tokens a GPU's step hardly gets shorter. A second step costs more than padding does, so the other
    # piece is as long as it can be while a small model's products still fill the GPU only once.
    "cuda": Pace((128, 640), 2048, 200, 8192, 256, 2, 1000),
    "cpu": Pace((32, 128, 512), 512, 24, 2048, 32, 0, 50),
}


def pace_of(device: torch.device) -> Pace:
    return _PACES[device.type]


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def rung_above(least: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, 16 and so on."""
    power = power_of_two(least)
    return power * 3 // 4 if power * 3 // 4 >= least else power


def rung_below(most: int) -> int:
    power = power_of_two(most + 1) // 2
    return power * 3 // 2 if power * 3 // 2 <= most else power


def first_piece(tokens: int, pieces: tuple[int, ...], step_cost: int) -> int:
    """The size of the first step of the quickest way through so many tokens."""
    return pieces[-1] if tokens >= pieces[-1] else _quickest(tokens + -tokens % pieces[0], pieces, step_cost)[1]


def last_piece(tokens: int, pieces: tuple[int, ...], step_cost: int) -> tuple[int, int]:
    """The size of the last step of that way, which has all the padding, and how many of the tokens it takes."""
    while (piece := first_piece(tokens, pieces, step_cost)) < tokens:
        tokens -= piece
    return piece, tokens


@cache
def _quickest(tokens: int, pieces: tuple[int, ...], step_cost: int) -> tuple[int, int]:
    if tokens <= 0:
        return 0, 0
    ways = [(step_cost + piece + _quickest(tokens - piece, pieces, step_cost)[0], piece) for piece in pieces[::-1]]
    return min(ways, key=lambda way: way[0])


def spare_bytes(device: torch.device) -> int:
    """How much more memory a cache may take. The rest is left to the steps, and to the user."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(0.85 * (torch.cuda.mem_get_info(device)[0] + unused))
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
