"""`fusewright bench`: a few common fusions on this machine, beside eager PyTorch."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

from fusewright.errors import FusewrightError
from fusewright.frontend.jit import jit
from fusewright.report import timing
from fusewright.report.text import amount

COLUMNS = 4096
# Enough that launches cost little beside the work.
ROWS = {"cpu": 2048, "cuda": 16384}


def _add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    wide = (x + residual).float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


# The arguments are matrices, `m`, and rows, `r`.
CASES: dict[str, tuple[Callable[..., Tensor], str]] = {
    "bias + GELU": (lambda x, bias: F.gelu(x + bias), "mr"),
    "SwiGLU": (lambda gate, up: F.silu(gate) * up, "mm"),
    "add + RMSNorm": (_add_rmsnorm, "mmr"),
    "scale + softmax": (lambda x: (x * 0.125).softmax(-1), "m"),
    "column sum of squares": (lambda x: (x * x).sum(0), "m"),
}


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="time a few fusions beside eager PyTorch")
    parser.add_argument("--device", type=str.lower, choices=tuple(ROWS), help="by default cuda, if there is a GPU")
    parser.add_argument("--rows", type=int, help=f"of each matrix, which has {COLUMNS} columns")
    parser.add_argument("--inductor", action="store_true", help="time TorchInductor too, which is slow to compile")
    parser.set_defaults(run=_bench)


def _bench(arguments: argparse.Namespace) -> None:
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    rows = ROWS[device.type] if arguments.rows is None else arguments.rows
    if device.type == "cuda" and not torch.cuda.is_available():
        raise FusewrightError("PyTorch sees no GPU here. Pass --device cpu.")
    if not 1 <= rows <= 1 << 16:
        raise FusewrightError(f"--rows takes 1 to {1 << 16}, not {rows}.")
    dtype, table = torch.bfloat16 if device.type == "cuda" else torch.float32, []
    for name, (function, kinds) in CASES.items():
        print(f"Timing {name}", file=sys.stderr)
        args = [torch.randn((rows, COLUMNS) if kind == "m" else COLUMNS, dtype=dtype, device=device) for kind in kinds]
        table.append({"": name} | _row(name, function, args, arguments.inductor))
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}; {rows} × {COLUMNS} in {dtype}; a copy moves {amount(timing.bandwidth(device), 'B/s')}\n")
    print(tabulate(table, "keys", colalign=["left"], stralign="right"))


def _row(name: str, function: Callable[..., Tensor], args: list[Tensor], with_rival: bool) -> dict[str, str]:
    want, device, ours = function(*args), args[0].device, jit(function, strict=True)
    began = perf_counter()
    for _ in range(3):
        got = ours(*args)
    first = perf_counter() - began
    if not torch.allclose(got, want, rtol=2e-2 if want.itemsize == 2 else 1e-4, atol=1e-5):
        raise FusewrightError(f"The result of {name} differs from eager's.")
    peers = {"eager": function, "Fusewright": ours}
    if with_rival:
        peers["Inductor"] = torch.compile(function, backend="inductor", dynamic=False)
        peers["Inductor"](*args)
    calls = 10 if device.type == "cuda" else 1
    turns = [
        {peer: timing.seconds(partial(run, *args), device, calls) for peer, run in peers.items()} for _ in range(2)
    ]
    times = {peer: min(turn[peer] for turn in turns) for peer in peers}
    return {peer: amount(taken, "s") for peer, taken in times.items()} | {
        "over eager": f"{times['eager'] / times['Fusewright']:.1f}×",
        "moves": amount(sum(x.nbytes for x in (*args, want)) / times["Fusewright"], "B/s"),
        "ready in": amount(first, "s"),
    }
