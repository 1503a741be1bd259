"""`from_pretrained`. `transformers` builds the model and loads the dense tensors. The quantized ones are read here."""

import copy
import ctypes
import os
import re
from collections import defaultdict
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.quantizers import register_quantization_config, register_quantizer

from fusewright.errors import FusewrightError
from fusewright.llm.quantized.formats import Stored, format_of, without_plain_zeros
from fusewright.llm.quantized.layers import install, is_transposed
from fusewright.llm.quantized.names import EXPERT_PARTS, Destination, Names
from fusewright.llm.quantized.saving import Saver, Scheme, make_savable, untie
from fusewright.llm.quantized.weights import QuantizedWeight, joined

# `transformers` picks its quantizer by the name of a method. While a checkpoint loads, its settings stand under ours.
METHOD = "fusewright"
_WHERE_FROM = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Activations and caches are never quantized.
_UNUSED = r"(input_scale|input_zero_point|activation_scale|[kv]_scale|[kv]_zero_point)$"


def from_pretrained(name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
    """The `transformers` model of a checkpoint, with its quantized weights still packed.

    The keywords are those of `transformers.AutoModelForCausalLM.from_pretrained`.
    """
    if "quantization_config" in kwargs:
        raise TypeError("from_pretrained takes no quantization_config. Load the model, and pass it to `quantize`.")
    name = os.path.expanduser(name_or_path)
    config = copy.deepcopy(kwargs.pop("config", None))
    if not isinstance(config, transformers.PreTrainedConfig):
        kept = {key: kwargs[key] for key in (*_WHERE_FROM, "trust_remote_code") if key in kwargs}
        kept |= {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
        config, kwargs = transformers.AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **kwargs)
        kwargs = {key: value for key, value in kwargs.items() if key != "name_or_path"} | kept
    owner = next((x for x in (config, config.get_text_config()) if getattr(x, "quantization_config", None)), None)
    if owner is None:
        return _class_of(config).from_pretrained(name, config=config, **kwargs)

    settings = vars(owner).pop("quantization_config")
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    format_of(settings)  # an unknown scheme is refused before anything is downloaded
    resizes, wants_info = kwargs.get("ignore_mismatched_sizes", False), kwargs.pop("output_loading_info", False)
    config.quantization_config = {"quant_method": METHOD, "settings": settings, "resizes": resizes}
    model, info = _class_of(config).from_pretrained(name, config=config, output_loading_info=True, **kwargs)
    if missing := sorted(info["missing_keys"]):
        raise FusewrightError(f"The checkpoint lacks the tensor {missing[0]}.")
    make_savable(model)
    return (model, info) if wants_info else model


def _class_of(config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    return (None if is_remote else next(filter(None, named), None)) or transformers.AutoModelForCausalLM


register_quantization_config(METHOD)(Scheme)


@register_quantizer(METHOD)
class _Loader(Saver):
    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        """The model is on the meta device. Its quantized weights are taken out, so that they are never made dense."""
        self._format = format_of(self.quantization_config.settings)  # type: ignore[attr-defined]
        self._files: dict[str, str] = {}
        self._shapes: dict[str, list[int]] = {}
        self._stems: defaultdict[str, dict[Destination, str]] = defaultdict(dict)  # by parameter
        names = Names(model)
        for stem in self._find_stems(checkpoint_files or ()):
            if target := names.target(stem + self._format.dense_suffix):
                self._stems[target.parameter][target] = stem
        for name, shape in () if self.quantization_config.resizes else self._shapes.items():  # type: ignore[attr-defined]
            parameter, wanted = names.plain(name)
            if wanted not in (None, shape) and parameter not in self._stems:
                raise FusewrightError(f"{name} has the shape {shape}, and should have {wanted}.")
        self._dense = {parameter: model.get_parameter(parameter) for parameter in self._stems}
        untie(model, set(self._stems))
        for parameter in self._stems:
            path, _, name = parameter.rpartition(".")
            module = model.get_submodule(path)
            delattr(module, name)
            setattr(module, name, torch.empty(0, 0, device="cpu"))  # no parameter, but a model may initialize it
        ours = [re.escape(suffix) + "$" for suffix in self._format.suffixes]
        layers = [parameter.removesuffix(".weight") for parameter in self._stems]
        ours += [rf"^{re.escape(layer)}(\.weight|\.bias)?$" for layer in layers]
        ours += [r"\.experts\.\d+\.\w+\.bias$"]  # GPTQ gives every layer one, if only of zeros
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours, _UNUSED}

    def _find_stems(self, files: Any) -> list[str]:
        stems, dense_suffix = [], self._format.dense_suffix
        for path in files:
            if not str(path).endswith(".safetensors"):
                raise FusewrightError(f"A quantized checkpoint must be in safetensors files, and {path} is not one.")
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    self._files[name], self._shapes[name] = path, file.get_slice(name).get_shape()
                    if suffix := next(filter(name.endswith, self._format.suffixes), None):
                        stems.append(name.removesuffix(suffix))
                    elif not dense_suffix and file.get_slice(name).get_dtype() in ("F8_E4M3", "I8", "U8"):
                        stems += [name] * name.endswith((".weight", *EXPERT_PARTS))  # its scales may be missing
        return list(dict.fromkeys(stems))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for parameter, stems in self._stems.items():
            path, _, name = parameter.rpartition(".")
            module, device = model.get_submodule(path), _device_of(model, path)
            with ExitStack() as files, torch.device("cpu"):
                # Closing the files after each weight gives their mapped pages back.
                opened = cache(lambda own, files=files: files.enter_context(safe_open(own, "pt")))

                @cache
                def fetch(key: str, opened: Any = opened) -> Tensor | None:
                    return opened(self._files[key]).get_tensor(key).clone() if key in self._files else None

                weight = self._read(parameter, self._dense[parameter], is_transposed(module), stems, fetch)
                bias = fetch(f"{stems.get(Destination(parameter), '').removesuffix('.weight')}.bias")
            install(module, name, without_plain_zeros(weight).to(device))
            if bias is not None and getattr(module, "bias", False) is None and bias.any():
                module.bias = torch.nn.Parameter(bias.to(device, weight.like.dtype))
            fetch.cache_clear()
            # The holes that a conversion leaves between the weights would otherwise add up to more than the weights.
            ctypes.CDLL(None).malloc_trim(0)
        return model

    def _read(
        self, parameter: str, dense: Tensor, transposed: bool, stems: dict[Destination, str], fetch: Any
    ) -> QuantizedWeight:
        shape = tuple((dense.mT if transposed else dense).shape)
        if whole := stems.get(Destination(parameter)):
            return self._format.read(Stored(whole, shape, dense.dtype, fetch))
        known, count = next(iter(stems.values())), len(EXPERT_PARTS[parameter.rpartition(".")[2]][0])
        experts = []
        for expert in range(shape[0]):
            parts = []
            for part in range(count):
                stem = stems.get(Destination(parameter, expert, part)) or _sibling(known, parameter, expert, part)
                parts.append(self._format.read(Stored(stem, (shape[1] // count, shape[2]), dense.dtype, fetch)))
                fetch.cache_clear()
            experts.append(joined(parameter, parts, stack=False))
        return joined(parameter, experts, stack=True)


def _sibling(stem: str, parameter: str, expert: int, part: int) -> str:
    """The name that another expert's layer would have. The checkpoint lacks it, and reading it will say so."""
    start, layer, end = re.fullmatch(r"(.*)\.\d+\.(\w+)(\.weight|)", stem).groups()  # type: ignore[union-attr]
    names = next(names for names in EXPERT_PARTS[parameter.rpartition(".")[2]] if layer in names)
    return f"{start}.{expert}.{names[part]}{end}"


def _device_of(model: Any, path: str) -> Any:
    places = getattr(model, "hf_device_map", None) or {}
    holders = [own for own in places if not own or f"{path}.".startswith(f"{own}.")]
    if (device := places[max(holders, key=len)] if holders else model.device) == "disk":
        raise FusewrightError(f"The device map puts {path} on the disk, where a quantized layer cannot be.")
    return device
