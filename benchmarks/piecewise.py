"""Piecewise CUDA graphs against the same program without graphs, at Llama-3.2-1B's shapes.

python -m benchmarks.piecewise [--layers N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

import fusewright
from fusewright import ops

HIDDEN, MLP, HEADS, KV_HEADS, HEAD, VOCABULARY = 2048, 8192, 32, 8, 64, 128256
PAGE, PAGES_A_SEQUENCE, MAX_SEQUENCES, CONTEXT = 16, 48, 32, 200
CAPTURE_SIZES = [1, 2, 4, 8, 16, *range(32, 513, 32)]
TOKENS = [1, 2, 3, 7, 16, 25, 32, 33, 64, 100, 129, 200, 257, 400, 481, 512]


def decoder(layers: int, device: str, dtype: torch.dtype) -> Callable[..., Tensor]:
    def weight(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, dtype=dtype) * shape[-1] ** -0.5

    widths = [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD]
    shapes = [(sum(widths), HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)]
    weights = [[weight(*shape) for shape in shapes] for _ in range(layers)]
    caches = [[weight(MAX_SEQUENCES * PAGES_A_SEQUENCE, PAGE, KV_HEADS, HEAD) for _ in "kv"] for _ in range(layers)]
    table, gain, angles = weight(VOCABULARY, HIDDEN), 1 + weight(HIDDEN), weight(PAGE * PAGES_A_SEQUENCE, HEAD) * 6

    def step(tokens: Tensor, positions: Tensor, *batch: Tensor) -> Tensor:
        x = F.embedding(tokens, table)
        residual = torch.zeros_like(x)
        for (qkv, out, gate_up, down), cache in zip(weights, caches, strict=True):
            ops.fused_add_rmsnorm(x, residual, gain, 1e-5)
            q, k, v = F.linear(x, qkv).split(widths, dim=1)
            ops.apply_rope_with_cos_sin_cache_inplace(positions, q, k, HEAD, angles)
            mixed = x.new_empty(x.size(0), HEADS, HEAD)
            ops.attention_inplace(*(y.unflatten(1, (-1, HEAD)) for y in (q, k, v)), *cache, *batch, mixed, HEAD**-0.5)
            x = F.linear(mixed.flatten(1), out)
            ops.fused_add_rmsnorm(x, residual, gain, 1e-5)
            gate, up = F.linear(x, gate_up).chunk(2, dim=1)
            x = F.linear(F.silu(gate) * up, down)
        ops.fused_add_rmsnorm(x, residual, gain, 1e-5)
        return x

    return step


def arguments(count: int, device: str) -> list[Tensor]:
    """Up to 32 sequences decode, and the last of them takes the remaining tokens as a prefill."""
    sequences = min(count, MAX_SEQUENCES)
    starts = torch.tensor([*range(sequences), count], dtype=torch.int32)
    positions = CONTEXT + (torch.arange(count) - sequences + 1).clamp(min=0)
    pages = torch.arange(sequences * PAGES_A_SEQUENCE, dtype=torch.int32).view(sequences, -1)
    made = [
        x.to(device, copy=True)
        for x in (torch.randint(VOCABULARY, (count,)), positions, pages, CONTEXT + starts.diff(), starts)
    ]
    for x in made:
        torch._dynamo.maybe_mark_dynamic(x, 0)
    return made


def milliseconds(step: Callable[..., Tensor], args: list[Tensor], calls: int = 10) -> float:
    step(*args)[0, 0].item()  # waits for the device
    start = time.perf_counter()
    for _ in range(calls):
        result = step(*args)
    result[0, 0].item()
    return (time.perf_counter() - start) / calls * 1e3


def warmed_up(step: Callable[..., Tensor], steps: list[list[Tensor]], **options: Any) -> tuple[Any, float]:
    """The compiled step, and the megabytes that its graphs and their inputs hold."""
    compiled = torch.compile(step, backend="fusewright", options={"split_at": [ops.attention_inplace], **options})
    reserved = []
    for capturing in (False, True):
        with fusewright.capture_piecewise(capturing):
            for args in steps:
                compiled(*args)
        torch.cuda.empty_cache()
        reserved.append(torch.cuda.memory_reserved())
    return compiled, (reserved[1] - reserved[0]) / 1e6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    step = decoder(parser.parse_args().layers, device, dtype)
    steps = {count: arguments(count, device) for count in sorted(TOKENS, reverse=True)}
    plain, _ = warmed_up(step, list(steps.values()), cuda_graphs=False)
    pieces, pool = warmed_up(step, list(steps.values()), capture_sizes=CAPTURE_SIZES)

    expected = {count: step(*args).float() for count, args in steps.items()}
    before, rows = fusewright.stats(), []
    for count in TOKENS:
        samples = [[milliseconds(fn, steps[count]) for fn in (plain, pieces)] for _ in range(3)]
        without, with_graphs = map(statistics.median, zip(*samples, strict=True))
        got, want = pieces(*steps[count]).float(), expected[count]
        rows.append((count, without, with_graphs, without / with_graphs, ((got - want).norm() / want.norm()).item()))
    after = fusewright.stats()
    print(
        tabulate(rows, ["tokens", "no graphs, ms", "piecewise, ms", "ratio", "difference from eager"], floatfmt=".3g")
    )
    print(f"captures in the warm-up: {before.graph_captures}, after it: {after.graph_captures - before.graph_captures}")
    print(f"kernels compiled after the warm-up: {after.kernels_compiled - before.kernels_compiled}", flush=True)
    if device == "cuda":
        with torch.cuda.stream(torch.cuda.Stream()):  # each stream has a pool of its own
            _, alone = warmed_up(step, [steps[max(TOKENS)]], capture_sizes=[max(TOKENS)])
        print(f"memory for all sizes: {pool:.0f} MB, for the largest alone: {alone:.0f} MB")


if __name__ == "__main__":
    main()
