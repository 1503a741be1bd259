"""`quantize`: rounds a model's weights to the nearest value of a scheme."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from fusewright.llm.quantized.layers import EXPERT_WEIGHTS, install, is_experts, is_transposed
from fusewright.llm.quantized.saving import make_savable
from fusewright.llm.quantized.weights import INT4_OFFSET, QuantizedWeight, packed

# The value that a group's largest magnitude is scaled to. For integers it is half a step past the highest code, which
# is as near to that code as rounding ever has to go.
LARGEST = {"int8": 127.5, "fp8": 448.0, "int4": 7.5}
DEFAULT_GROUP_SIZE = 128
# A weight is rounded in pieces of this many elements, which bounds the float32 temporaries.
PIECE_ELEMENTS = 1 << 22

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize(model: Model, scheme: str, *, group_size: int | None = None, head: bool = False) -> Model:
    """Rounds the weights of the model's linear layers and experts to "int8", "fp8" or "int4", in place.

    Each `group_size` neighbouring inputs of an output share a scale. By default that is 128, or the largest power of
    two that divides a layer's width. The output head stays dense unless `head` is set; routers and adapters always do.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"quantize takes a torch.nn.Module, not {type(model).__name__}.")
    if (kind := str(scheme).strip().lower()) not in LARGEST:
        raise ValueError(f"There is no scheme {scheme!r}. Choose among {', '.join(map(repr, LARGEST))}.")
    if group_size is not None and (type(group_size) is not int or group_size < 1):
        raise ValueError(f"group_size must be a positive integer, not {group_size!r}.")
    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    places = [place for place in _dense_weights(model) if head or place[1] is not output]
    if not places:
        raise ValueError("The model has no dense linear layer left to quantize.")
    # Everything is checked first, so that an error leaves the model as it was.
    for path, module, name in places:
        _check(f"{path}.{name}".lstrip("."), _matrix(module, name), group_size)
    for _, module, name in places:
        install(module, name, _rounded(_matrix(module, name), kind, group_size))
    if outermost := next((own for own in model.modules() if isinstance(own, PreTrainedModel)), None):
        make_savable(outermost)
    return model


def _dense_weights(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str]]:
    # A small error in a router sends a token to other experts.
    routers = {own for block in model.modules() if any(map(is_experts, block.children())) for own in block.children()}
    for path, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if is_experts(module):
            yield from ((path, module, name) for name in EXPERT_WEIGHTS if name in own)
        elif isinstance(module, torch.nn.Linear | Conv1D) and "weight" in own:
            is_adapter = any(part.startswith("lora_") for part in path.split("."))
            yield from [(path, module, "weight")] * (module not in routers and not is_adapter)


def _matrix(module: torch.nn.Module, name: str) -> Tensor:
    weight = getattr(module, name).detach()
    return weight.mT if is_transposed(module) else weight


def _check(name: str, weight: Tensor, group_size: int | None) -> None:
    if weight.is_meta or type(weight) is not Tensor or not weight.is_floating_point() or weight.itemsize < 2:
        raise ValueError(f"{name} cannot be quantized: it is on the meta device, or is not a plain tensor of floats.")
    if group_size and weight.shape[-1] % group_size:
        raise ValueError(f"{name} has {weight.shape[-1]} inputs, which groups of {group_size} do not divide.")
    if not weight.numel() or not all(extreme.isfinite() for extreme in torch.aminmax(weight)):
        raise ValueError(f"{name} cannot be quantized: it is empty, or holds a NaN or an infinity.")


def _rounded(weight: Tensor, kind: Any, group_size: int | None) -> QuantizedWeight:
    width = weight.shape[-1]
    group_size = group_size or min(width & -width, DEFAULT_GROUP_SIZE)
    matrices = weight if weight.ndim == 3 else [weight]
    pieces = (piece for matrix in matrices for piece in matrix.split(max(PIECE_ELEMENTS // width, 1)))
    rounded = zip(*(_rounded_rows(piece, kind, group_size) for piece in pieces), strict=True)
    codes, scales = (torch.cat(parts).unflatten(0, weight.shape[:-1]) for parts in rounded)
    return QuantizedWeight(kind, width, weight.dtype, codes, scales)


def _rounded_rows(rows: Tensor, kind: str, group_size: int) -> tuple[Tensor, Tensor]:
    groups, top = rows.float().unflatten(-1, (-1, group_size)), LARGEST[kind]
    exact = groups.abs().amax(-1) / top
    # A scale is rounded up, so that the largest weight is not clipped.
    scales = exact.to(rows.dtype)
    scales = torch.where(scales < exact, scales.nextafter(scales.new_tensor(torch.inf)), scales)
    scales = torch.where(scales == 0, 1, scales)
    values = (groups / scales[..., None].float()).flatten(-2)
    if kind == "fp8":
        return values.clamp(-top, top).to(torch.float8_e4m3fn).view(torch.uint8), scales
    whole = values.round().clamp(-top - 0.5, top - 0.5)
    return packed(whole + INT4_OFFSET) if kind == "int4" else whole.to(torch.int8), scales
