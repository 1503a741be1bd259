"""`generate()` as users call it: a static cache, top-p sampling, and 20 prompts of different lengths."""

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import accuracy, measure, peers, spec
from benchmarks.architectures import MODEL_MODULES, build_model, random_tokens
from benchmarks.spec import Cell, Metric, Row, Settings, Suite, Workload
from benchmarks.trial import Trial

# The prompt lengths of each request. One with several prompts is a left-padded batch.
REQUESTS = [
    *[(17,), (230,), (64,), (9, 41, 88, 120), (151,), (33,), (402,)],
    *[(75,), (12,), (190, 26, 260, 57), (311,), (48,), (101,), (140,)],
]
# Other lengths than the timed ones: a peer may compile for a batch size beforehand, but not for a prompt.
WARM_UP_REQUESTS = [(20,), (70, 30, 14, 50), (90,), (35, 110, 60, 22)]
WARM_UP_TOKENS = 6
PROMPTS = sum(map(len, REQUESTS))
LONGEST_PROMPT = max(map(max, REQUESTS))
CHECKED_BATCH = WARM_UP_REQUESTS[1]


class FirstTokenClock:
    """A logits processor. It is no plain function, whose signature `generate()` would parse anew for each token."""

    def __init__(self) -> None:
        self.start, self.seconds = time.perf_counter(), 0.0

    def __call__(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if not self.seconds:
            scores[0, 0].item()  # waits for the device
            self.seconds = time.perf_counter() - self.start
        return scores


class GenerateTrial(Trial):
    """Each round is one request, and gives its share of the ms a token."""

    def __init__(self, name: str, peer: str, settings: Settings) -> None:
        from transformers import CompileConfig

        self.peer, self.settings = peer, settings
        self.model = build_model(name, settings)
        self.model.generation_config.eos_token_id = None  # every peer must make the same number of tokens
        self.model.generation_config.pad_token_id = 0
        self.inputs = self._prompts(CHECKED_BATCH)
        self.first_token_seconds: list[float] = []
        self._generate(self.inputs, 2, disable_compile=True)

        self.compiling: dict[str, Any] = {}
        if peer == "eager":
            self.compiling["disable_compile"] = True
        elif peer == "jit":
            self.model.forward = peers.wrap(self.model.forward, peer, settings)
        else:
            config = self.compiling["compile_config"] = CompileConfig(**peers.compile_arguments(peer, settings))
            config._compile_all_devices = True  # without it, generate() compiles nothing on CPU

    def _prompts(self, lengths: Sequence[int]) -> dict[str, Tensor]:
        width = max(lengths)
        mask = torch.tensor([[0] * (width - length) + [1] * length for length in lengths], device=self.settings.device)
        return {"input_ids": random_tokens(self.model, len(lengths), width) * mask, "attention_mask": mask}

    def _generate(self, prompts: dict[str, Tensor], tokens: int, **arguments: Any) -> Any:
        return self.model.generate(
            **prompts,
            max_new_tokens=tokens,
            do_sample=True,
            top_p=0.9,
            cache_implementation="static",
            max_cache_len=LONGEST_PROMPT + max(self.settings.new_tokens, WARM_UP_TOKENS),
            **arguments,
        )

    def call(self) -> Any:
        return self._generate(self.inputs, WARM_UP_TOKENS, **self.compiling)

    def first_call(self) -> Cell:
        def serve() -> None:
            for lengths in WARM_UP_REQUESTS:
                self._generate(self._prompts(lengths), WARM_UP_TOKENS, **self.compiling)

        return {"first_call_s": measure.wall_seconds(serve, self.settings)}

    def warm_up(self) -> None:
        self.held_before = measure.held_megabytes(self.settings)
        self.counters_before = peers.counters(self.peer)

    def sample(self, round_index: int) -> float:
        prompts, clock = self._prompts(REQUESTS[round_index]), FirstTokenClock()
        request = partial(self._generate, prompts, self.settings.new_tokens, logits_processor=[clock])
        seconds = measure.wall_seconds(partial(request, **self.compiling), self.settings)
        self.first_token_seconds.append(clock.seconds)
        return seconds * 1e3 / (PROMPTS * self.settings.new_tokens)

    def observe(self) -> Cell:
        counters = peers.counters(self.peer, self.counters_before)
        cell = {
            "first_token_ms": 1e3 * statistics.median(self.first_token_seconds),
            "retained_mb": measure.held_megabytes(self.settings) - self.held_before,
            "call_counters": counters,
        }
        if counters:
            cell |= {"late_kernels": counters["kernels_compiled"], "late_captures": counters["graph_captures"]}
        return cell

    def _logits(self, **arguments: Any) -> Tensor:
        """The logits of a few steps on a fixed continuation: sampled tokens would part ways at the first near tie."""

        def force(tokens: Tensor, scores: Tensor) -> Tensor:
            forced = torch.full_like(scores, -torch.inf)
            forced[:, tokens.shape[1]] = 0
            return forced

        arguments |= {"logits_processor": [force], "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(self._generate(self.inputs, WARM_UP_TOKENS, **arguments).logits)

    def check(self) -> Cell:
        actual = self._logits(**self.compiling)
        vars(self.model).pop("forward", None)
        eager = self._logits(disable_compile=True)
        if self.settings.dtype not in accuracy.NARROW:
            return accuracy.judge(actual, eager)
        with accuracy.InFloat32():
            reference = self._logits(disable_compile=True)
        return accuracy.judge(actual, eager, reference)


def add_rates(rows: dict[str, Row]) -> None:
    for row in rows.values():
        for cell in row.values():
            if "time" in cell:
                cell["tokens_a_second"] = 1e3 / cell["time"]


def suite(settings: Settings) -> Suite:
    workloads = [
        Workload(name, partial(GenerateTrial, name), gigabytes, default)
        for name, gigabytes, default in [
            ("llama-3.2-1b", 5, settings.cuda),
            ("qwen3-0.6b", 4, False),
            ("smollm2-135m", 2, not settings.cuda),
        ]
    ]
    metrics = [
        Metric("time", "ms a generated token, prompts and sampling included", spec.RIVALS),
        Metric("tokens_a_second", "tokens a second"),
        Metric("first_token_ms", "median ms to the first token's scores", spec.RIVALS),
        Metric("first_call_s", "warm-up of four short requests, s", spec.INDUCTOR),
        spec.WARM_FIRST_CALL,
        Metric("late_kernels", "kernels compiled after the warm-up"),
        Metric("late_captures", "CUDA graphs captured after the warm-up"),
        Metric("retained_mb", "memory retained since the warm-up, MB"),
        spec.ERROR_RATIO,
    ]
    rival = "reduce-overhead" if settings.cuda else "inductor"
    return Suite(
        workloads,
        ("eager", rival, *spec.OURS),
        metrics,
        rounds=len(REQUESTS),
        combine=sum,
        derive=add_rates,
        preload=MODEL_MODULES,
    )
