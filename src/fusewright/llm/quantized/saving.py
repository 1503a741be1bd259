"""Makes `save_pretrained` write a quantized model as a compressed-tensors checkpoint."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusewright.errors import FusewrightError
from fusewright.llm.quantized.layers import QuantizedModule, is_experts
from fusewright.llm.quantized.names import Names
from fusewright.llm.quantized.weights import QuantizedWeight, nibbles, packed

METHOD = "compressed-tensors"


class Scheme(QuantizationConfigMixin):
    """A `quantization_config` with any settings."""

    def __init__(self, **settings: Any) -> None:
        vars(self).update(settings)


class Saver(HfQuantizer):
    """What `transformers` asks a quantized model."""

    is_trainable = is_compileable = True  # adapters can be trained on top

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        state = {name: x for name, x in model.state_dict().items() if "quantized" not in name.split(".")}
        for stem, _, weight, rows in _layers(model):
            if weight.kind == "table":
                raise FusewrightError(f"{stem} has NF4 or MXFP4 weights, which are not saved. Keep their checkpoint.")
            state |= {stem + suffix: tensor for suffix, tensor in _tensors(weight, rows)}
        return state, {}


def make_savable(model: Any) -> None:
    """Tells `transformers` that the model is quantized, and describes its layers in its configuration."""
    modules = [(path, module) for path, module in model.named_modules() if isinstance(module, QuantizedModule)]
    untie(model, {f"{path}.{name}" for path, module in modules for name in module.quantized})
    scheme = Scheme(**_settings(model))
    model.config.quantization_config, model.hf_quantizer, model.is_quantized = scheme.to_dict(), Saver(scheme), True
    model.quantization_method = METHOD


def untie(model: Any, weights: set[str]) -> None:
    """A quantized head no longer shares the dense embeddings."""
    tied = getattr(model, "all_tied_weights_keys", {})
    if broken := [target for target, source in tied.items() if target in weights or source in weights]:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        for target in broken:
            del tied[target]


def _layers(model: Any) -> Iterator[tuple[str, str, QuantizedWeight, Any]]:
    """Each weight of the checkpoint: its name, its layer's name, and which rows of which quantized weight it is."""
    names = Names(model)
    for path, module in model.named_modules():
        for name, weight in module.quantized.items() if isinstance(module, QuantizedModule) else ():
            if not (is_experts(module) and (parts := names.expert_parts(f"{path}.{name}"))):
                yield f"{path}.{name}", path, weight, ...
                continue
            experts, rows = weight.codes.shape[0], weight.codes.shape[1] // len(parts)
            for expert, (number, part) in ((expert, pair) for expert in range(experts) for pair in enumerate(parts)):
                layer = f"{path}.{expert}.{part}"
                yield f"{layer}.weight", layer, weight, (expert, slice(number * rows, (number + 1) * rows))


def _tensors(weight: QuantizedWeight, rows: Any) -> Iterator[tuple[str, Tensor]]:
    def words(codes: Tensor) -> Tensor:
        if weight.kind == "int4":
            return codes if codes.dtype == torch.int32 else packed(codes)
        unsigned = torch.nn.functional.pad(codes.view(torch.uint8) ^ 128, (0, -codes.shape[-1] % 4))
        return unsigned.flatten().view(torch.int32).unflatten(0, (*codes.shape[:-1], -1))

    # `save_pretrained` takes tensors that share memory for tied ones.
    codes, scales = (x if rows is ... else x[rows].clone() for x in (weight.codes, weight.scales))
    yield "_scale", scales
    if weight.kind == "fp8":
        yield "", codes.view(torch.float8_e4m3fn)
        return
    if weight.order is not None:
        yield "_g_idx", (weight.order.argsort() // weight.group_size).int()
        codes = (nibbles(codes) if weight.kind == "int4" else codes)[..., weight.order.argsort()]
        codes = packed(codes) if weight.kind == "int4" else codes
    yield "_packed", words(codes)
    yield "_shape", torch.tensor([*codes.shape[:-1], weight.width])
    if weight.zeros is not None:
        yield "_zero_point", words(weight.zeros[rows].mT).mT.contiguous()


def _settings(model: Any) -> dict[str, Any]:
    schemes: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for _, layer, weight, _ in _layers(model):
        schemes[weight.kind, weight.group_size, weight.zeros is None].append(layer)
    # The commonest scheme is that of every linear layer which is not named.
    ranked = sorted(schemes.items(), key=lambda pair: -len(pair[1]))
    linear = {path: x for path, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
    groups = [
        {
            "targets": list(dict.fromkeys(layers)) if number else ["Linear"],
            "format": "float-quantized" if kind == "fp8" else "pack-quantized",
            "weights": {
                "type": "float" if kind == "fp8" else "int",
                "num_bits": 8 if kind in ("fp8", "int8") else 4,
                "symmetric": symmetric,
                "strategy": "group",
                "group_size": group_size,
            },
        }
        for number, ((kind, group_size, symmetric), layers) in enumerate(ranked)
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": [path for path, module in linear.items() if not isinstance(module, QuantizedModule)],
    }
