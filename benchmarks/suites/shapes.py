"""BERT under changing (batch, length): what each new shape costs in time, kernels and memory."""

import itertools
import random
import statistics
from functools import partial

import torch
from torch import Tensor

from benchmarks import measure, peers
from benchmarks.architectures import MODEL_MODULES, build_model, random_tokens
from benchmarks.spec import ERROR_RATIO, OURS, RIVALS, Cell, Metric, Settings, Suite, Workload
from benchmarks.trial import Trial

ROUNDS = 10
# Not of batch 1, for which Dynamo makes a graph of its own.
FIRST_SHAPE = (3, 77)
SMALL_TOKENS = 256


class ShapesTrial(Trial):
    """Each round takes the next tenth of the shapes, and calls each of them `repeats` times."""

    def __init__(self, distinct: bool, peer: str, settings: Settings, dynamic: bool | None = None) -> None:
        """Dynamo is always told that sizes vary. `jit` finds out by itself, unless it is given `dynamic`."""
        batches, lengths = (range(1, 33), range(8, 513)) if settings.cuda else (range(1, 9), range(8, 129))
        possible, generator = list(itertools.product(batches, lengths)), random.Random(0)
        if distinct:
            self.shapes, self.repeats = generator.sample(possible, settings.pairs), 3
        else:
            self.shapes, self.repeats = generator.choices(possible, k=settings.random_pairs), 1
        # cuDNN plans attention anew for each shape, which would slow eager down far more than it does us.
        torch.backends.cuda.enable_cudnn_sdp(False)
        model = self.model = build_model("bert-base", settings)
        self.verdicts: list[Cell] = []
        self.held: list[float] = []
        self.later: list[float] = []  # ms a call, in each round after the first
        self.small: list[float] = []
        self.ran_compiled = 0

        def forward(tokens: Tensor) -> Tensor:
            return model(tokens).last_hidden_state

        first = [random_tokens(model, *FIRST_SHAPE)]
        super().__init__(peer, settings, forward, first, dynamic=dynamic if peer == "jit" else True)

    def warm_up(self) -> None:
        self.after_one_shape = peers.counters(self.peer)

    def sample(self, round_index: int) -> float:
        shapes = self.shapes[round_index::ROUNDS]
        batches = [random_tokens(self.model, *shape) for shape in shapes]
        if self.repeats > 1:
            seconds = sum(self._repeat_and_check(tokens) for tokens in batches)
        else:
            remaining = iter(batches)
            seconds = measure.wall_seconds(lambda: self.compiled(next(remaining)), self.settings, len(batches))
            self.inputs = batches[-1:] or self.inputs
            self.later += [1e3 * seconds / len(batches)] if batches and round_index else []
            if round_index == ROUNDS - 1:
                self._time_small_shapes()
        if self.repeats > 1:
            self.held.append(measure.held_megabytes(self.settings))
        return seconds

    def _time_small_shapes(self) -> None:
        """Each call is timed by itself, until the device has finished it."""
        small = {(batch, length) for batch in range(1, 9) for length in range(8, SMALL_TOKENS // batch + 1)}
        unseen = sorted(small - {*self.shapes})
        for shape in random.Random(0).sample(unseen, min(len(unseen), len(self.shapes) // 25)):
            work = partial(self.compiled, random_tokens(self.model, *shape))
            self.small.append(1e3 * measure.wall_seconds(work, self.settings))

    def _repeat_and_check(self, tokens: Tensor) -> float:
        self.inputs = [tokens]
        seconds = measure.wall_seconds(self.call, self.settings, self.repeats - 1)
        before = peers.counters(self.peer)
        seconds += measure.wall_seconds(self.call, self.settings)
        self.ran_compiled += peers.counters(self.peer, before).get("kernel_launches", 0) > 0
        if self.peer != "eager":
            verdict = super().check()
            if "wrong" in verdict:
                verdict["wrong"] += f", at the shape {tuple(tokens.shape)}"
            self.verdicts.append(verdict)
        return seconds

    def observe(self) -> Cell:
        cell: Cell = {}
        if self.later:
            cell["later_ms"] = statistics.mean(self.later)
        if self.small:
            cell["small_ms"] = statistics.median(self.small)
        if self.held:
            cell |= {"held_mb": self.held, "late_growth_mb": self.held[-1] - self.held[ROUNDS // 2 - 1]}
        if self.peer in OURS:
            first, total = (
                counters["kernels_compiled"] + counters["disk_hits"]
                for counters in (self.after_one_shape, peers.counters(self.peer))
            )
            cell |= {"kernels_for_one_shape": first, "kernels": total, "kernel_growth": total / max(first, 1)}
            if self.repeats > 1:
                cell["third_compiled"] = 100 * self.ran_compiled / len(self.shapes)
        return cell

    def check(self) -> Cell:
        verdicts = [*self.verdicts, super().check()]
        return max(verdicts, key=lambda verdict: ("wrong" in verdict, verdict.get("error", 0)))


def suite(settings: Settings) -> Suite:
    workloads = [
        Workload(f"bert-{settings.pairs}-distinct", partial(ShapesTrial, True), gigabytes=6),
        Workload(f"bert-{settings.random_pairs}-random", partial(ShapesTrial, False), gigabytes=6),
        Workload(f"bert-{settings.random_pairs}-dynamic", partial(ShapesTrial, False, dynamic=True), gigabytes=6),
    ]
    metrics = [
        Metric("time", "total s after the first shape", RIVALS),
        Metric("first_call_s", "s for the first shape, until a call has run compiled"),
        Metric("later_ms", "ms a call after the first tenth of the shapes", RIVALS),
        Metric("small_ms", f"median ms for a new shape of at most {SMALL_TOKENS} tokens", RIVALS),
        Metric("third_compiled", "shapes whose third call ran compiled, %"),
        Metric("kernel_growth", "kernels for all shapes, over those for one"),
        Metric("late_growth_mb", "memory gained over the second half of the shapes, MB"),
        ERROR_RATIO,
    ]
    return Suite(workloads, ("eager", *OURS), metrics, rounds=ROUNDS, combine=sum, preload=MODEL_MODULES)
