"""Runs a hand-written kernel body on a card, real or emulated."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.devices.bound import BoundLaunch
from fusewright.devices.render import C_TYPES
from fusewright.fusion.geometry import Grid


def kernel_source(body: str, tensors: dict[str, torch.Tensor], values: Sequence[str] = (), preamble: str = "") -> str:
    """A kernel `test`, in whose body each tensor is a pointer of its name and each value an int64."""
    fields = [f"{C_TYPES[tensor.dtype]}* {name};" for name, tensor in tensors.items()]
    fields += [f"fw::i64 {name};" for name in values]
    return f"""#include "math.cuh"
#include "ptx.cuh"
{preamble}
struct Args {{ {" ".join(fields)} }};
extern "C" __global__ void test(const __grid_constant__ Args args) {{
  const auto [{", ".join([*tensors, *values])}] = args;
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  {body}
}}
"""


def load(card: Any, source: str) -> Any:
    return card.toolchain.load(card.toolchain.compile(source, "test"), "test")


def run(
    card: Any,
    body: str,
    geometry: tuple[int, int, int, int] = (1, 32, 1, 0),
    preamble: str = "",
    **tensors: torch.Tensor,
) -> Callable[[], None]:
    """Launch the body once, and return a function that launches it again."""
    function = load(card, kernel_source(body, tensors, preamble=preamble))
    pointers = tuple((position, 0) for position in range(len(tensors)))
    launcher = card.launcher([BoundLaunch(function, pointers, (), Grid(*geometry), first=True)])

    def again() -> None:
        launcher(*[tensor.data_ptr() for tensor in tensors.values()])

    again()
    return again
