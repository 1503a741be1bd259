"""Modules whose weights are quantized. Each stays an instance of its own class, so code that looks for it finds it."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from fusewright import compat
from fusewright.errors import FusewrightError
from fusewright.llm.quantized.weights import QuantizedWeight

EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it keeps its experts as `transformers` does, in tensors of three dimensions."""
    return {"has_gate", "is_transposed"} <= vars(module).keys()


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether the module's own weights have their inputs before their outputs."""
    return isinstance(module, Conv1D) or (is_experts(module) and bool(module.is_transposed))


def install(module: Any, name: str, weight: QuantizedWeight) -> None:
    """Puts `weight` in the place of the module's parameter."""
    if not isinstance(module, QuantizedModule):
        module.__class__ = _quantized_class(module.__class__, is_experts(module))
        module.quantized = torch.nn.ModuleDict()
    if name not in module.quantized:
        delattr(module, name)
    module.quantized[name] = weight


class _Unpacked(torch.nn.Parameter):
    """A dense copy. Whoever assigns to its `data`, as a merge of LoRA does, means to change the layer."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise FusewrightError(
            "The weight of a quantized layer cannot be changed. Leave an adapter unmerged, or merge it into the dense "
            "model and quantize that."
        )


class QuantizedModule(torch.nn.Module):
    """Reading a quantized weight by its old name unpacks it."""

    quantized: Any  # a ModuleDict of QuantizedWeight

    def __getattr__(self, name: str) -> Any:
        if name == "quantized" or name not in getattr(self, "quantized", ()):
            return super().__getattr__(name)
        weight = _dense(self, name)
        is_traced = torch.compiler.is_compiling() or compat.dispatch_mode_count()
        return weight if is_traced else _Unpacked(weight, requires_grad=False)


def _dense(module: QuantizedModule, name: str, experts: Any = None) -> Tensor:
    weight = module.quantized[name].dense(experts)
    return weight.mT if is_transposed(module) else weight


class QuantizedLinear(QuantizedModule, torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.quantized["weight"]
        return F.linear(input if weight.order is None else input[..., weight.order], weight.as_stored(), self.bias)


class QuantizedExperts(QuantizedModule):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """With few tokens, only the chosen experts are unpacked."""
        few = top_k_index.numel() <= self.quantized["down_proj"].codes.shape[0]
        multiply = ALL_EXPERTS_FUNCTIONS["batched_mm" if few else "grouped_mm"]
        return multiply(_ChosenExperts(self) if few else self, hidden_states, top_k_index, top_k_weights)


class _ChosenExperts:
    """Stands for a module of experts, or with `name` for one of its weights, which is unpacked when it is indexed."""

    def __init__(self, module: QuantizedModule, name: str = "") -> None:
        self._module, self._name = module, name

    def __getattr__(self, name: str) -> Any:
        return _ChosenExperts(self._module, name) if name in self._module.quantized else getattr(self._module, name)

    def __getitem__(self, experts: Tensor) -> Tensor:
        return _dense(self._module, self._name, experts)


@cache
def _quantized_class(kind: type, has_experts: bool) -> Any:
    if kind is torch.nn.Linear:
        return QuantizedLinear
    bases = QuantizedExperts if has_experts else QuantizedModule, kind
    return type(f"Quantized{kind.__name__}", bases, {"__module__": __name__})
