"""BERT under changing (batch, length): what each new shape costs in time, kernels and memory."""

import itertools
import random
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


class ShapesTrial(Trial):
    """Each round takes the next tenth of the shapes, and calls each of them `repeats` times."""

    def __init__(self, distinct: bool, peer: str, settings: Settings) -> None:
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
        self.ran_compiled = 0

        def forward(tokens: Tensor) -> Tensor:
            return model(tokens).last_hidden_state

        super().__init__(peer, settings, forward, [random_tokens(model, *FIRST_SHAPE)], dynamic=True)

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
        if self.repeats > 1:
            self.held.append(measure.held_megabytes(self.settings))
        return seconds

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
    ]
    metrics = [
        Metric("time", "total s after the first shape", RIVALS),
        Metric("third_compiled", "shapes whose third call ran compiled, %"),
        Metric("kernel_growth", "kernels for all shapes, over those for one"),
        Metric("late_growth_mb", "memory gained over the second half of the shapes, MB"),
        ERROR_RATIO,
    ]
    return Suite(workloads, ("eager", *OURS), metrics, rounds=ROUNDS, combine=sum, preload=MODEL_MODULES)
