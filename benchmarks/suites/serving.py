"""The in-place LLM ops at the shapes of Llama-3-8B and DeepSeek-V2-Lite. Shrinking divides tokens and lengths.

Our peers call the op. The others compute the same in plain PyTorch: for prefill, that is its fused causal attention.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import measure, peers
from benchmarks.kernel_trial import shrink_factor
from benchmarks.spec import ERROR_RATIO, OURS, RIVALS, Cell, Metric, Settings, Suite, Workload
from benchmarks.trial import Trial

TOKENS, HIDDEN, VOCABULARY, POSITIONS = 16384, 4096, 32000, 256
HEADS, KV_HEADS, HEAD_SIZE, EPS, BASE = 32, 8, 128, 1e-6, 10000.0
ROTATING = HEADS + KV_HEADS
MLA_HEADS, LATENT, ROTARY = 16, 512, 64


class Case(NamedTuple):
    op: str
    args: tuple[Any, ...]
    plain: Callable[[], Any]  # writes nothing
    results: tuple[Tensor, ...]  # where the op leaves what `plain` returns
    bytes: int = 0  # the least traffic possible, if that is what bounds it


class OpTrial(Trial):
    """µs a call. On a GPU each takes longer than the host needs to start the next."""

    calls_a_round, units_a_second = 4, 1e6

    def __init__(self, make: Callable[..., Case], peer: str, settings: Settings) -> None:
        randn = partial(torch.randn, device=settings.device, dtype=settings.dtype)
        self.case = case = make(randn, shrink_factor(settings))
        self.initial = [result.clone() for result in case.results]
        super().__init__(peer, settings, case.plain, ())
        if peer in OURS:
            from fusewright import ops

            op = getattr(ops, case.op)
            self.compiled = partial(peers.wrap(lambda *args: op(*args), peer, settings, dynamic=False), *case.args)

    def rewind(self) -> None:
        for result, initial in zip(self.case.results, self.initial, strict=True):
            result.copy_(initial)

    def first_call(self) -> Cell:
        return super().first_call() | ({"bytes": self.case.bytes} if self.case.bytes else {})

    def sample(self, round_index: int) -> float:
        if not self.settings.cuda:
            return super().sample(round_index)
        seconds = measure.device_seconds(lambda: [self.call() is None for _ in range(self.calls_a_round)])
        return seconds / self.calls_a_round * self.units_a_second

    def result(self) -> Any:
        returned = super().result()
        return _finite(self.case.results if self.peer in OURS else returned)

    def run_eagerly(self) -> Any:
        return _finite(super().run_eagerly())


def _finite(results: Any) -> list[Tensor]:
    """A masked logit is compared as a number."""
    return [x.nan_to_num(torch.nan, torch.inf, -8.0) for x in results]


def _rotated(x: Tensor, cos_sin: Tensor, is_neox: bool) -> Tensor:
    sides, side = ((2, -1), -2) if is_neox else ((-1, 2), -1)
    (a, b), (cos, sin) = x.unflatten(-1, sides).unbind(side), cos_sin[:, None].chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], side).flatten(-2)


def add_rmsnorm(randn: Any, shrink: int) -> Case:
    x, residual, weight = randn(TOKENS // shrink, HIDDEN), randn(TOKENS // shrink, HIDDEN), randn(HIDDEN)

    def plain() -> Any:
        return F.rms_norm(total := x + residual, [HIDDEN], weight, EPS), total

    return Case("fused_add_rmsnorm", (x, residual, weight, EPS), plain, (x, residual), 4 * x.nbytes)


def rope(randn: Any, shrink: int, norms: bool, is_neox: bool = True, head_size: int = HEAD_SIZE) -> Case:
    qkv, weight = randn(TOKENS // shrink, (ROTATING + KV_HEADS) * head_size), randn(head_size)
    heads, device = qkv.unflatten(1, (-1, head_size))[:, :ROTATING], qkv.device
    positions = torch.randint(POSITIONS, (len(qkv),), device=device)
    frequencies = BASE ** (torch.arange(0, head_size, 2, device=device) / -head_size)
    angles = torch.arange(POSITIONS, device=device)[:, None] * frequencies
    cache = torch.cat([angles.cos(), angles.sin()], 1)

    def plain() -> Any:
        x = F.rms_norm(heads, [head_size], weight, EPS) if norms else heads[:]
        return (_rotated(x, cache[positions], is_neox).type_as(x),)

    if norms:
        args = (qkv, HEADS, KV_HEADS, KV_HEADS, head_size, EPS, weight, weight.clone(), BASE, is_neox, positions)
        return Case("fused_qk_norm_rope", args, plain, (heads,), 2 * heads.nbytes)
    args = (positions, heads[:, :HEADS].flatten(1), heads[:, HEADS:].flatten(1), head_size, cache, is_neox)
    return Case("apply_rope_with_cos_sin_cache_inplace", args, plain, (heads,), 2 * heads.nbytes)


def bitmask(randn: Any, shrink: int) -> Case:
    logits = randn(TOKENS // shrink**2, VOCABULARY)
    words = torch.randint(-(2**31), 2**31, (len(logits), VOCABULARY // 32), device=logits.device).int()

    def plain() -> Any:
        bits = words[..., None] >> torch.arange(32, device=logits.device, dtype=torch.int32) & 1
        return (logits.masked_fill(bits.flatten(1) == 0, -torch.inf),)

    return Case("logits_bitmask", (logits, words), plain, (logits,), 2 * logits.nbytes + words.nbytes)


def _batch(pages: Tensor, sequences: int, new: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sequences that fill all the pages, in a shuffled order, once each has its `new` tokens."""
    table = torch.randperm(len(pages), device=pages.device, dtype=torch.int32).view(sequences, -1)
    lengths = torch.full_like(table[:, 0], table.shape[1] * pages.shape[1])
    return table, lengths, torch.arange(sequences + 1, device=pages.device, dtype=torch.int32) * new


def decode(randn: Any, shrink: int) -> Case:
    caches = [randn(64 * 4096 // shrink**2 // 16, 16, KV_HEADS, HEAD_SIZE) for _ in "kv"]
    table, *rest = _batch(caches[0], 64 // shrink, 1)
    q, output = (randn(len(table), HEADS, HEAD_SIZE) for _ in range(2))

    def plain() -> Any:
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in caches)
        return (F.scaled_dot_product_attention(q.unflatten(1, (KV_HEADS, -1)), k, v).flatten(1, 2),)

    args = (q, *(cache[table[:, -1], -1] for cache in caches), *caches, table, *rest, output, HEAD_SIZE**-0.5)
    return Case("attention_inplace", args, plain, (output,), 2 * caches[0].nbytes)


def mla_decode(randn: Any, shrink: int) -> Case:
    cache, scale = randn(64 * 4096 // shrink**2 // 64, 64, LATENT + ROTARY), 192**-0.5
    table, *rest = _batch(cache, 64 // shrink, 1)
    q, output = randn(len(table), MLA_HEADS, LATENT + ROTARY), randn(len(table), MLA_HEADS, LATENT)

    def plain() -> Any:
        keys = cache[table].flatten(1, 2)
        return ((q @ keys.mT * scale).softmax(-1) @ keys[..., :LATENT],)

    parts = (part for x in (q, cache[table[:, -1], -1]) for part in x.split([LATENT, ROTARY], -1))
    return Case("mla_inplace", (*parts, cache, table, *rest, output, scale), plain, (output,), cache.nbytes)


def prefill(randn: Any, shrink: int) -> Case:
    length = 2048 // shrink
    q, k, v, output = (randn(4 * length, heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS))
    caches = [randn(4 * length // 16, 16, KV_HEADS, HEAD_SIZE) for _ in "kv"]

    def batched(x: Tensor) -> Tensor:
        return x.unflatten(0, (4, length)).transpose(1, 2)

    def plain() -> Any:
        return (F.scaled_dot_product_attention(*map(batched, (q, k, v)), is_causal=True, enable_gqa=True),)

    args = (q, k, v, *caches, *_batch(caches[0], 4, length), output, HEAD_SIZE**-0.5)
    return Case("attention_inplace", args, plain, (batched(output),))


CASES = {
    "add-rmsnorm": add_rmsnorm,
    "qk-norm-rope": partial(rope, norms=True),
    "qk-norm-rope-interleaved": partial(rope, norms=True, is_neox=False),
    "qk-norm-rope-head-64": partial(rope, norms=True, head_size=64),
    "cached-rope": partial(rope, norms=False),
    "cached-rope-interleaved": partial(rope, norms=False, is_neox=False),
    "logits-bitmask": bitmask,
    "attention-decode-64x4096": decode,
    "mla-decode-64x4096": mla_decode,
    "attention-prefill-4x2048": prefill,
}


def suite(settings: Settings) -> Suite:
    workloads = [Workload(name, partial(OpTrial, make), gigabytes=3.0) for name, make in CASES.items()]
    metrics = [
        Metric("time", "µs a call", RIVALS),
        Metric("bandwidth_share", "share of copy bandwidth, %"),
        ERROR_RATIO,
    ]
    return Suite(workloads, ("eager", "jit"), metrics, rounds=7, enough_seconds=0.3, share_workers=True)
