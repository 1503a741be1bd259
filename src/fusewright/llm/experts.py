"""Chooses how a step's experts are written down. `transformers` has two ways, which compute the same."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

# A copy of the chosen experts is never made by a compiled step, but it is by the runs that record it.
MAX_COPIED_BYTES = 2 << 30
_NAME = "fusewright"


def adopt_experts(config: Any) -> None:
    if getattr(config, "_experts_implementation", None) in ("auto", "grouped_mm", "batched_mm"):
        config._experts_implementation = _NAME


def _experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Gathering the experts saves the five launches that sort the tokens, which matters in a decode step on a GPU."""
    copied = top_k_index.numel() * sum(weight.nbytes // len(weight) for weight in module.parameters())
    name = "batched_mm" if hidden_states.is_cuda and copied <= MAX_COPIED_BYTES else "grouped_mm"
    return ALL_EXPERTS_FUNCTIONS[name](module, hidden_states, top_k_index, top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(_NAME, _experts)
