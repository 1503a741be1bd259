"""From the name of a weight in a checkpoint to its place in the model, by the rules of `transformers`."""

from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from fusewright.errors import FusewrightError
from fusewright.llm.quantized.layers import is_experts

# Most checkpoints have a linear layer for each expert. For each weight of the model, the names that its parts may have.
EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}


class Destination(NamedTuple):
    parameter: str  # its whole name in the model
    expert: int | None = None  # if the checkpoint has each on its own
    part: int = 0  # of that expert's outputs


class Names:
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._model, self._parameters = model, dict(model.named_parameters(remove_duplicate=False))
        self._rules = [[x for x in rules if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter)]

    def _renamed(self, name: str) -> tuple[str, Any]:
        """The name in the model, and the rule that would also rearrange the tensor, if there is one."""
        return rename_source_key(name, *self._rules, self._model.base_model_prefix, self._parameters)  # type: ignore[arg-type,call-arg]

    def plain(self, name: str) -> tuple[str, list[int] | None]:
        """The name in the model, and the shape that the tensor must have if it is loaded as it is."""
        parameter, rearranged = self._renamed(name)
        is_plain = parameter in self._parameters and not rearranged
        return parameter, list(self._parameters[parameter].shape) if is_plain else None

    def target(self, name: str) -> Destination | None:
        """None if the model has no such weight."""
        parameter, rearranged = self._renamed(name)
        if parameter not in self._parameters:
            return None
        if not rearranged:
            return Destination(parameter)
        path, _, own = parameter.rpartition(".")
        *_, expert, layer, _ = ["", "", *name.split(".")]
        parts = next((names for names in EXPERT_PARTS.get(own, ()) if layer in names), None)
        if not (parts and expert.isdigit() and is_experts(self._model.get_submodule(path))):
            raise FusewrightError(f"{name} is quantized, and transformers would have to rearrange it into {parameter}.")
        return Destination(parameter, int(expert), parts.index(layer))

    def expert_parts(self, parameter: str) -> tuple[str, ...] | None:
        """The layers that each expert has for this weight in a checkpoint, or None if the weight is stored whole."""
        path, _, own = parameter.rpartition(".")
        return next((x for x in EXPERT_PARTS[own] if self._renamed(f"{path}.0.{x[0]}.weight")[0] == parameter), None)
