"""One training step: forward under autocast, backward, and AdamW. The model and the optimizer are both compiled."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure, peers, spec
from benchmarks.architectures import MODEL_MODULES, random_tokens
from benchmarks.spec import Cell, Metric, Settings, Suite, Workload
from benchmarks.trial import Trial

# The check compares the losses of this many steps with eager's. Inductor draws other dropout masks, so it soon strays.
CHECKED_STEPS, LOSS_TOLERANCE = 3, 0.005


class StepTrial(Trial):
    calls_a_round = 4

    def __init__(self, batch: int, length: int, whole: bool, peer: str, settings: Settings) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        self.peer, self.settings = peer, settings
        with torch.device(settings.device):
            self.model = model = GPT2LMHeadModel(GPT2Config(n_layer=settings.layers or 12)).train()
        if whole:  # or `transformers` logs a warning before the loss, at which Dynamo breaks the graph
            model.loss_type = "ForCausalLM"
        self.initial = {name: x.to("cpu", copy=True) for name, x in model.state_dict().items()}
        self.tokens = random_tokens(model, batch, length)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=True)
        self.compiled = peers.wrap(self.loss, peer, settings), peers.wrap(self.optimizer.step, peer, settings)

    def loss(self, tokens: Tensor) -> Tensor:
        with torch.autocast(self.settings.device, torch.bfloat16, enabled=self.settings.cuda):
            return self.model(tokens, labels=tokens, use_cache=False).loss

    def step(self, forward: Any, update: Any) -> Tensor:
        with torch.enable_grad():
            loss = forward(self.tokens)
            loss.backward()
        update()
        self.optimizer.zero_grad()
        return loss.detach().clone()

    def call(self) -> Tensor:
        if self.peer == "reduce-overhead":
            torch.compiler.cudagraph_mark_step_begin()
        return self.step(*self.compiled)

    def observe(self) -> Cell:
        peak = measure.peak_megabytes(self.warm_up, self.settings)
        allocated = {"allocated_mb": torch.cuda.max_memory_allocated() / measure.MB} if self.settings.cuda else {}
        return super().observe() | {"peak_mb": peak} | allocated

    def curve(self, step: Any) -> Tensor:
        self.model.load_state_dict(self.initial)
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        torch.manual_seed(0)
        return torch.stack([step() for _ in range(CHECKED_STEPS)])

    def check(self) -> Cell:
        actual = self.curve(self.call)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        eager = self.curve(partial(self.step, self.loss, self.optimizer.step))
        error = ((actual - eager) / eager).abs().max().item()
        wrong = {} if error <= LOSS_TOLERANCE else {"wrong": f"its losses are {actual}, and eager's {eager}"}
        return {"error": error} | wrong


def suite(settings: Settings) -> Suite:
    batch, length = (8, 1024) if settings.cuda else (2, 128)
    workloads = [
        Workload(f"gpt2-{batch}x{length}", partial(StepTrial, batch, length, True), 18),
        Workload(f"gpt2-{batch}x{length}-graph-break", partial(StepTrial, batch, length, False), 18, settings.cuda),
    ]
    metrics = [
        Metric("time", "wall ms a step", spec.RIVALS),
        spec.FIRST_CALL,
        Metric("launches", "launches a step"),
        Metric("peak_mb", "peak memory, MB", spec.INDUCTOR),
        Metric("allocated_mb", "peak memory in tensors, MB", spec.INDUCTOR),
    ]
    return Suite(workloads, ("eager", "inductor", "fusewright"), metrics, 9, enough_seconds=1.0, preload=MODEL_MODULES)
