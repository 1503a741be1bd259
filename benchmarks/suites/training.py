"""One training step: forward, backward and AdamW.

Small models keep float32 weights under autocast, and their optimizer is compiled too. Llama is fine-tuned in bfloat16
with PyTorch's fused optimizer.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure, peers, spec
from benchmarks.architectures import MODEL_MODULES, build_model, random_tokens
from benchmarks.spec import Cell, Metric, Settings, Suite, Workload
from benchmarks.trial import Trial

# The check compares the losses of this many steps with eager's. Inductor draws other dropout masks, so it soon strays.
CHECKED_STEPS, LOSS_TOLERANCE = 3, 0.005
LORA_RANK, CLASSES = 16, 1000

# A model, and the arguments for which it returns a loss.
Task = tuple[Any, dict[str, Any]]


def _text(model: Any, batch: int, length: int, settings: Settings) -> dict[str, Any]:
    tokens = random_tokens(model, *((batch, length) if settings.cuda else (2, 128)))
    return {"input_ids": tokens, "labels": tokens}


def _built(factory: str, model_type: str, settings: Settings, **sizes: int) -> Any:
    import transformers

    sizes |= {"num_hidden_layers": settings.layers} if settings.layers else {}
    with torch.device(settings.device):
        return getattr(transformers, factory).from_config(transformers.AutoConfig.for_model(model_type, **sizes))


def gpt2(settings: Settings, whole: bool = True) -> Task:
    model = _built("AutoModelForCausalLM", "gpt2", settings)
    if whole:  # or `transformers` logs a warning before the loss, at which Dynamo breaks the graph
        model.loss_type = "ForCausalLM"
    return model, _text(model, 8, 1024, settings) | {"use_cache": False}


def bert(settings: Settings) -> Task:
    model = _built("AutoModelForMaskedLM", "bert", settings)
    return model, _text(model, 16, 512, settings)


def classifier(model_type: str, settings: Settings) -> Task:
    batch, on_device = 64 if settings.cuda else 8, {"device": settings.device}
    images, labels = torch.randn(batch, 3, 224, 224, **on_device), torch.randint(CLASSES, (batch,), **on_device)
    model = _built("AutoModelForImageClassification", model_type, settings, num_labels=CLASSES)
    return model, {"pixel_values": images, "labels": labels}


def llama(settings: Settings, lora: bool = False) -> Task:
    model = build_model("llama-3.2-1b", settings)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    return model, _text(model, 4, 2048, settings) | {"use_cache": False}


class StepTrial(Trial):
    calls_a_round = 4

    def __init__(self, make: Callable[[Settings], Task], peer: str, settings: Settings) -> None:
        self.peer, self.settings = peer, settings
        self.model, self.arguments = make(settings)
        self.model.train()
        self.is_narrow = self.model.dtype != torch.float32
        self.initial = {name: x.to("cpu", copy=True) for name, x in self.model.state_dict().items()}
        self.trained = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4, **{"fused" if self.is_narrow else "foreach": True})
        update = peers.wrap(self.optimizer.step, "eager" if self.is_narrow else peer, settings)
        self.compiled = peers.wrap(self.loss, peer, settings), update

    def loss(self, arguments: dict[str, Any]) -> Tensor:
        with torch.autocast(self.settings.device, torch.bfloat16, enabled=self.settings.cuda and not self.is_narrow):
            return self.model(**arguments).loss

    def step(self, forward: Any, update: Any) -> Tensor:
        with torch.enable_grad():
            loss = forward(self.arguments)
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
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-4, fused=self.is_narrow)
        eager = self.curve(partial(self.step, self.loss, self.optimizer.step))
        error = ((actual - eager) / eager).abs().max().item()
        wrong = {} if error <= LOSS_TOLERANCE else {"wrong": f"its losses are {actual}, and eager's {eager}"}
        return {"error": error} | wrong


def workloads(settings: Settings, prefix: str = "") -> list[Workload]:
    tasks: list[tuple[str, Callable[[Settings], Task], float]] = [
        ("gpt2", gpt2, 18),
        ("bert-base", bert, 12),
        ("vit-base", partial(classifier, "vit"), 8),
        ("resnet-50", partial(classifier, "resnet"), 6),
        ("llama-3.2-1b", llama, 45),
        ("llama-3.2-1b-lora", partial(llama, lora=True), 45),
    ]
    return [Workload(prefix + name, partial(StepTrial, make), gigabytes) for name, make, gigabytes in tasks]


def suite(settings: Settings) -> Suite:
    first, *others = workloads(settings)
    broken = Workload("gpt2-graph-break", partial(StepTrial, partial(gpt2, whole=False)), 18, settings.cuda)
    chosen = [first, broken, *(replace(each, default=False) for each in others)]
    metrics = [
        Metric("time", "wall ms a step", spec.RIVALS),
        spec.FIRST_CALL,
        Metric("launches", "launches a step"),
        Metric("peak_mb", "peak memory, MB", spec.INDUCTOR),
        Metric("allocated_mb", "peak memory in tensors, MB", spec.INDUCTOR),
    ]
    return Suite(chosen, ("eager", "inductor", "fusewright"), metrics, 9, enough_seconds=1.0, preload=MODEL_MODULES)
