"""Attention over long sequences: through the library's function, through `flex_attention`, and written out.

Shrinking divides the length, the window and the documents.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.spec import ERROR_RATIO, INDUCTOR, Metric, Settings, Suite, Workload
from benchmarks.trial import Trial

CAP, WINDOW, DOCUMENT = 50.0, 1024, 700
# By the suffix of a workload's name: the batch, the heads, the length and the size of a head.
SHAPES = {"": (2, 16, 4096, 128), "-head-64": (2, 16, 4096, 64), "-16k": (1, 16, 16384, 128)}
CPU_SHAPE = (1, 8, 2048, 64)

Attention = Callable[[Tensor, Tensor, Tensor], Any]


def _capped(scores: Tensor, *place: Tensor) -> Tensor:
    return (scores / CAP).tanh() * CAP


def causal(length: int, shrink: int, device: str) -> Attention:
    return partial(F.scaled_dot_product_attention, is_causal=True)


def flex_capped(length: int, shrink: int, device: str) -> Attention:
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, length, length, device)
    return partial(flex_attention, score_mod=_capped, block_mask=blocks)


def flex_window(length: int, shrink: int, device: str) -> Attention:
    def within(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (i >= j) & (i - j < WINDOW // shrink)

    return partial(flex_attention, block_mask=create_block_mask(within, None, None, length, length, device))


def flex_documents(length: int, shrink: int, device: str) -> Attention:
    document = torch.arange(length, device=device) // (DOCUMENT // shrink)
    blocks = create_block_mask(lambda b, h, i, j: document[i] == document[j], None, None, length, length, device)
    return partial(flex_attention, block_mask=blocks)


def written_capped(length: int, shrink: int, device: str) -> Attention:
    future = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = _capped(q @ k.mT * q.shape[-1] ** -0.5).masked_fill(future, -torch.inf)
        return scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    return attention


class AttentionTrial(Trial):
    """Eager stores the scores, so it checks only the first head."""

    calls_a_round = 16

    def __init__(
        self, make: Callable[..., Attention], shape: tuple[int, ...], backward: bool, peer: str, settings: Settings
    ) -> None:
        shrink = settings.shrink or 1
        shape = (*shape[:2], shape[2] // shrink, shape[3])
        *inputs, self.gradient = (torch.randn(shape, device=settings.device, dtype=settings.dtype) for _ in range(4))
        self.backward, attention = backward, make(shape[2], shrink, settings.device)
        super().__init__(peer, settings, lambda q, k, v: attention(q, k, v), inputs, dynamic=False)

    def run(self, attention: Attention, inputs: Any, gradient: Tensor) -> list[Tensor]:
        if not self.backward:
            return [attention(*inputs)]
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs]
            result = attention(*leaves)
            return [result.detach(), *torch.autograd.grad(result, leaves, gradient)]

    def call(self) -> list[Tensor]:
        return self.run(self.compiled, self.inputs, self.gradient)

    def result(self) -> list[Tensor]:
        return [x[:1, :1] for x in self.call()]

    def run_eagerly(self, dtype: torch.dtype | None = None) -> list[Tensor]:
        *inputs, gradient = (x[:1, :1].to(dtype) for x in (*self.inputs, self.gradient))
        return self.run(self.fn, inputs, gradient)

    def run_in_float32(self) -> list[Tensor]:
        return self.run_eagerly(torch.float32)


def suite(settings: Settings) -> Suite:
    workloads = [
        Workload(
            make.__name__.replace("_", "-") + suffix + "-backward" * backward,
            partial(AttentionTrial, make, shape, backward),
            gigabytes=8.0 if make is written_capped or suffix == "-16k" else 1.0,
            default=not suffix,
        )
        for suffix, shape in (SHAPES if settings.cuda else {"": CPU_SHAPE}).items()
        for make in (causal, flex_capped, flex_window, flex_documents, written_capped)
        for backward in (False, True)[: 1 + (settings.cuda and make is not causal)]
    ]
    metrics = [Metric("time", "wall ms a call", INDUCTOR), ERROR_RATIO]
    return Suite(workloads, ("inductor", "fusewright"), metrics, rounds=7, enough_seconds=0.3, share_workers=True)
