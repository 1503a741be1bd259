"""A private copy of a model's modules and configuration, which shares the model's tensors and uses our attention."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from fusewright.compat import modules
from fusewright.errors import Unsupported
from fusewright.frontend.jit.state_walk import OwnHook
from fusewright.llm.attention import IMPLEMENTATION, blank_padding
from fusewright.llm.experts import adopt_experts


def private_view(model: Any) -> Any:
    """Raises `Unsupported` if code of the user's would see the engine's flat batches in place of its own."""
    _refuse_foreign_code(model)
    copies: dict[int, Any] = {}
    configs: dict[int, Any] = {}

    def view_of(module: torch.nn.Module) -> Any:
        if id(module) not in copies:
            view = copies[id(module)] = modules.with_children(module, view_of)
            vars(view).pop("generation_config", None)  # users change it freely, and no step depends on it
            for name, value in vars(module).items():
                if isinstance(value, PreTrainedConfig):
                    config = vars(view)[name] = copy.deepcopy(value, configs)
                    config._attn_implementation = IMPLEMENTATION
                    adopt_experts(config)
            if isinstance(module, PreTrainedModel):  # a step has no padding, and the check would wait for the GPU
                vars(view)["warn_if_padding_and_no_attention_mask"] = _nothing
            _fix_rope(view)
        return copies[id(module)]

    view = view_of(model)
    vars(view).pop("forward", None)
    modules.add_own_hook(view.get_input_embeddings(), blank_padding)
    if (head := view.get_output_embeddings()) is not None:
        modules.add_own_pre_hook(head, _store_single_row)
    return view


def _store_single_row(head: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A write through an index is always stored. Otherwise each block of the head would repeat the last norms."""
    if len(args) != 1 or args[0].shape[:-1] != (1, 1):
        return None
    first = torch.zeros(1, dtype=torch.int64, device=args[0].device)
    return (torch.zeros_like(args[0]).index_copy_(0, first, args[0]),)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _refuse_foreign_code(model: Any) -> None:
    if model.config.is_encoder_decoder:
        raise Unsupported("the model is an encoder-decoder")
    for hook in modules.forward_hooks(model):
        home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
        if not home.startswith(("transformers.", "torch.nn.")) and not isinstance(hook, OwnHook):
            raise Unsupported("the model has forward hooks")
    # A `forward` that is only wrapped, as by `jit` or `torch.compile`, is still the class's own.
    innermost = inspect.unwrap(model.forward)
    if getattr(innermost, "__func__", innermost) is not inspect.unwrap(type(model).forward):
        raise Unsupported("the model's forward has been replaced")
    for name in ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation"):
        if not getattr(getattr(model, name), "__module__", "").startswith("transformers."):
            raise Unsupported(f"the model has a {name} of its own")


def _stretching_ropes(module: Any) -> Iterator[tuple[str | None, int]]:
    """For each kind of layer whose RoPE depends on the longest sequence in a batch, the length where that begins."""
    kinds = vars(module).get("rope_type")
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            parameters = module.config.rope_parameters
            yield layer_type, parameters.get(layer_type, parameters)["original_max_position_embeddings"]
        elif isinstance(kind, str) and "dynamic" in kind:
            yield layer_type, module.original_max_seq_len


def _fix_rope(view: Any) -> None:
    """Keep the frequencies of short sequences. `fixed_rope_length` says up to where they are the right ones."""
    for layer_type, _ in list(_stretching_ropes(view)):
        prefix = f"{layer_type}_" if layer_type else ""
        setattr(view, f"{prefix}inv_freq", getattr(view, f"{prefix}original_inv_freq"))
        view.rope_type = {**view.rope_type, layer_type: "fixed"} if layer_type else "fixed"


def fixed_rope_length(model: Any) -> float:
    """The most tokens of a sequence that the view computes as the model does."""
    lengths: list[Any] = [length for module in model.modules() for _, length in _stretching_ropes(module)]
    if type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation:
        # Such a model may drop its cache at this length, in order to compute it again with the long frequencies.
        lengths.append(getattr(model.config, "original_max_position_embeddings", None))
    return min(filter(None, lengths), default=float("inf"))
