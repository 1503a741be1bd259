"""How each library stores a quantized weight, and the conversion of its tensors to a `QuantizedWeight`."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.errors import FusewrightError
from fusewright.llm.quantized.weights import INT4_OFFSET, Kind, QuantizedWeight, packed

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FLOAT8 = torch.float8_e4m3fn
# The nibbles of an AWQ word hold the columns 0, 2, 4, 6, 1, 3, 5, 7. This says where each column is.
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
MXFP4_MAGNITUDES, MXFP4_GROUP = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0), 32
Settings = Mapping[str, Any]


class Stored(NamedTuple):
    """The tensors of one weight in a checkpoint. Their names are its `stem` and a suffix."""

    stem: str
    shape: tuple[int, ...]  # of the dense weight, with the inputs last
    dtype: torch.dtype  # of the model
    fetch: Callable[[str], Tensor | None]  # by its whole name

    def has(self, suffix: str) -> bool:
        return self.fetch(self.stem + suffix) is not None

    def get(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """With no `shapes`, any will do."""
        name = self.stem + suffix
        if (tensor := self.fetch(name)) is None:
            raise FusewrightError(f"The checkpoint lacks the tensor {name}.")
        if tensor.dtype not in dtypes:
            raise FusewrightError(
                f"{name} has the dtype {tensor.dtype}, and should have {' or '.join(map(str, dtypes))}."
            )
        if shapes and tensor.shape not in map(tuple, shapes):
            wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
            raise FusewrightError(f"{name} has the shape {list(tensor.shape)}, and should have {wanted}.")
        return tensor

    def weight(self, kind: Kind, codes: Tensor, scales: Tensor, **rest: Tensor | None) -> QuantizedWeight:
        return QuantizedWeight(kind, self.shape[-1], self.dtype, codes, scales, **rest)


class Format(NamedTuple):
    read: Callable[[Stored], QuantizedWeight]
    suffixes: tuple[str, ...]  # a tensor with one of these belongs to a quantized weight
    dense_suffix: str = ""  # the stem and this are the name that the dense weight would have


def format_of(settings: Settings) -> Format:
    """`settings` is the `quantization_config` of a checkpoint."""
    is_bitsandbytes = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = str(settings.get("quant_method", "bitsandbytes" if is_bitsandbytes else None)).lower()
    if method not in FORMATS:
        raise FusewrightError(f"The checkpoint is quantized with {method!r}. Fusewright reads {', '.join(FORMATS)}.")
    return FORMATS[method](settings)


def _setting(settings: Settings, method: str, name: str, default: Any, allowed: Sequence[Any]) -> Any:
    value = default if settings.get(name) is None else settings[name]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        known = " or ".join(map(repr, allowed))
        raise FusewrightError(f"The checkpoint's {method} scheme has {name}={value!r}. Fusewright reads only {known}.")
    return value


def _blocks(stored: Stored, blocks: Sequence[Sequence[int]]) -> dict[tuple[int, ...], tuple[int, int]]:
    """For each of these blocks of a weight, the shape of a tensor that has an element for each."""
    *experts, n, k = stored.shape
    return {(*experts, math.ceil(n / rows), math.ceil(k / columns)): (rows, columns) for rows, columns in blocks}


def _by_groups(stored: Stored, tensor: Tensor, block: tuple[int, int]) -> Tensor:
    """From an element for each block to one for each group of each output. Groups must divide the width."""
    (*_, n, k), (rows, columns) = stored.shape, block
    group = math.gcd(k, min(columns, k))
    return tensor[
        ..., torch.arange(n, device="cpu")[:, None] // rows, torch.arange(0, k, group, device="cpu") // columns
    ]


def _powers_of_two(exponents: Tensor) -> Tensor:
    """Bytes in the UE8M0 format, as bfloat16, which has the same exponents."""
    return exponents.view(torch.float8_e8m0fnu).to(torch.bfloat16)


def _fields(words: Tensor, bits: int) -> Tensor:
    """The unsigned codes in int32 words, along the last dimension, in bytes."""
    codes = words.flatten().view(torch.uint8)
    return (torch.stack([codes & 15, codes >> 4], -1) if bits == 4 else codes).view(*words.shape[:-1], -1)


def _integers(
    stored: Stored, bits: int, words: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None = None
) -> QuantizedWeight:
    """Codes and zeros are unsigned, and the codes lie in `words` along the inputs. `groups` has that of each input."""
    width, order = stored.shape[-1], None
    if groups is not None and (groups.diff() < 0).any():
        order = groups.argsort(stable=True)
        codes = _fields(words, bits)[..., order]
        words = packed(codes) if bits == 4 else codes
    if bits == 4:
        return stored.weight("int4", words, scales, zeros=zeros, order=order)
    codes = (_fields(words, 8)[..., :width] ^ 128).view(torch.int8)
    zeros = None if zeros is None else (zeros ^ 128).view(torch.int8)
    return stored.weight("int8", codes, scales, zeros=zeros, order=order)


def _groups_of_inputs(stored: Stored, suffix: str, group: int) -> Tensor | None:
    if not stored.has(suffix):
        return None
    width = stored.shape[-1]
    groups = stored.get(suffix, (torch.int32, torch.int64), [width])
    if (groups == -1).all():  # compressed-tensors writes this where there is no order
        return None
    if not (groups.sort().values == torch.arange(width, device="cpu") // group).all():
        raise FusewrightError(f"{stored.stem}{suffix} does not give each group {group} inputs.")
    return groups


def without_plain_zeros(weight: QuantizedWeight) -> QuantizedWeight:
    """GPTQ stores zeros even if they all lie in the middle of the range."""
    if weight.zeros is not None and (weight.zeros == (INT4_OFFSET if weight.kind == "int4" else 0)).all():
        weight.zeros = None
    return weight


def _compressed_tensors(settings: Settings) -> Format:
    method, layouts = "compressed-tensors", ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
    _setting(settings.get("sparsity_config") or {}, method, "format", "dense", ["dense"])
    _setting(settings, method, "transform_config", {}, [{}])
    layout, schemes = _setting(settings, method, "format", layouts[0], [*layouts, "mixed-precision", "dense"]), []
    for group in (settings.get("config_groups") or {}).values():
        if not isinstance(group, Mapping):
            raise FusewrightError(f"The checkpoint's {method} scheme names a preset for {group}, and not its settings.")
        if scheme := group.get("weights"):
            _setting(group, method, "format", layout, [*layouts, "mixed-precision"])
            is_float = _setting(scheme, method, "type", "int", ["int", "float"]) == "float"
            _setting(scheme, method, "num_bits", 8, [8] if is_float else [4, 8])
            _setting(scheme, method, "strategy", "tensor", ["tensor", "channel", "group", "block"])
            schemes.append(scheme)
    asymmetric = not any(scheme.get("symmetric", True) for scheme in schemes)

    def block_of(scheme: Settings, n: int, k: int) -> Any:
        group = (1, scheme["group_size"]) if (scheme.get("group_size") or 0) > 0 else None
        return tuple(scheme.get("block_structure") or group or (1 if scheme.get("strategy") == "channel" else n, k))

    def read(stored: Stored) -> QuantizedWeight:
        *experts, n, k = stored.shape
        blocks = _blocks(stored, [block_of(scheme, n, k) for scheme in schemes])
        whole = [(), (1,)] * ((n, k) in blocks.values() and not experts)
        scales = stored.get("_scale", FLOATS, *blocks, *whole)
        shape = tuple(scales.shape) if scales.ndim > 1 else (1, 1)
        block, zeros = blocks[shape], None
        scales = _by_groups(stored, scales.view(shape), block)
        if stored.has("") and not stored.has("_packed"):
            codes = stored.get("", (torch.int8, FLOAT8), stored.shape)
            if codes.dtype == FLOAT8:
                return stored.weight("fp8", codes.view(torch.uint8), scales)
            words, bits = codes.view(torch.uint8) ^ 128, 8
        else:
            widths = {(*experts, n, math.ceil(k * own / 32)): own for own in {x.get("num_bits", 8) for x in schemes}}
            words = stored.get("_packed", [torch.int32], *widths)
            bits = widths[tuple(words.shape)]
        if asymmetric or stored.has("_zero_point"):
            if stored.get("_zero_point", (torch.int32, torch.int8)).dtype == torch.int32:
                zeros = stored.get("_zero_point", [torch.int32], (*experts, math.ceil(n * bits / 32), shape[-1]))
                zeros = _fields(zeros.mT, bits).mT[..., :n, :]
            else:
                zeros = stored.get("_zero_point", [torch.int8], shape, *whole).view(shape).view(torch.uint8)
                zeros = zeros + (1 << bits - 1)
            zeros = _by_groups(stored, zeros, block)
        return _integers(stored, bits, words, scales, zeros, _groups_of_inputs(stored, "_g_idx", block[1]))

    return Format(read, ("_packed", "_scale", "_zero_point", "_g_idx", "_shape"))


def _by_outputs(stored: Stored, group: int, scales: Tensor, zeros: Tensor) -> list[Tensor]:
    return [_by_groups(stored, tensor.mT, (1, group)) for tensor in (scales, zeros)]


def _gptq(settings: Settings) -> Format:
    bits = _setting(settings, "GPTQ", "bits", 4, [4, 8])
    layout = _setting(settings, "GPTQ", "checkpoint_format", settings.get("format", "gptq"), ["gptq", "gptq_v2"])

    def read(stored: Stored) -> QuantizedWeight:
        n, k = stored.shape
        group = size if (size := settings.get("group_size", 128)) > 0 else k
        words = stored.get(".qweight", [torch.int32], (math.ceil(k * bits / 32), n)).mT
        scales = stored.get(".scales", FLOATS, (math.ceil(k / group), n))
        zeros = _fields(stored.get(".qzeros", [torch.int32], (len(scales), math.ceil(n * bits / 32))), bits)[:, :n]
        zeros = (zeros + (layout == "gptq")) & (1 << bits) - 1
        if settings.get("desc_act") and not settings.get("static_groups"):
            stored.get(".g_idx", (torch.int32, torch.int64))
        scales, zeros = _by_outputs(stored, group, scales, zeros)
        return _integers(stored, bits, words, scales, zeros, _groups_of_inputs(stored, ".g_idx", group))

    return Format(read, (".qweight", ".qzeros", ".scales", ".g_idx"), ".weight")


def _awq(settings: Settings) -> Format:
    _setting(settings, "AWQ", "bits", settings.get("w_bit", 4), [4])
    _setting(settings, "AWQ", "version", settings.get("format", "gemm"), ["gemm"])

    def columns(words: Tensor) -> Tensor:
        return _fields(words, 4).unflatten(-1, (-1, 8))[..., AWQ_PLACES].flatten(-2)

    def read(stored: Stored) -> QuantizedWeight:
        n, k = stored.shape
        group = size if (size := settings.get("group_size", 128)) > 0 else k
        words = packed(columns(stored.get(".qweight", [torch.int32], (k, n // 8))).mT)
        scales = stored.get(".scales", FLOATS, (math.ceil(k / group), n))
        zeros = columns(stored.get(".qzeros", [torch.int32], (len(scales), n // 8)))
        return _integers(stored, 4, words, *_by_outputs(stored, group, scales, zeros))

    return Format(read, (".qweight", ".qzeros", ".scales"), ".weight")


def _block_fp8(settings: Settings) -> Format:
    _setting(settings, "FP8", "fmt", "e4m3", ["e4m3", "float8_e4m3fn"])

    def read(stored: Stored) -> QuantizedWeight:
        *experts, n, k = stored.shape
        size = settings.get("weight_block_size", (128, 128) if stored.has("_scale_inv") else None)
        ((shape, block),) = _blocks(stored, [tuple(size or (n, k))]).items()
        shapes = [shape] if size else [shape, experts, (*experts, 1)]
        # Despite its name, the tensor holds factors.
        suffix = "_scale" if stored.has("_scale") and not stored.has("_scale_inv") else "_scale_inv"
        scales = stored.get(suffix, (*FLOATS, torch.uint8, torch.float8_e8m0fnu), *shapes).view(shape)
        scales = _by_groups(stored, scales if scales.dtype in FLOATS else _powers_of_two(scales), block)
        return stored.weight("fp8", stored.get("", [FLOAT8], stored.shape).view(torch.uint8), scales)

    return Format(read, ("_scale_inv", "_scale"))


def _mxfp4(settings: Settings) -> Format:
    def read(stored: Stored) -> QuantizedWeight:
        shape = *stored.shape[:-1], stored.shape[-1] // MXFP4_GROUP
        codes = stored.get("_blocks", [torch.uint8], (*shape, MXFP4_GROUP // 2)).flatten(-2).view(torch.int32)
        scales = _powers_of_two(stored.get("_scales", (torch.uint8, torch.float8_e8m0fnu), shape))
        table = torch.tensor([sign * x for sign in (1, -1) for x in MXFP4_MAGNITUDES], dtype=stored.dtype, device="cpu")
        return stored.weight("table", codes, scales, table=table)

    return Format(read, ("_blocks", "_scales"))


def _bitsandbytes(settings: Settings) -> Format:
    _setting(settings, "bitsandbytes", "load_in_8bit", False, [False])
    kind = _setting(settings, "bitsandbytes", "bnb_4bit_quant_type", "fp4", ["nf4", "fp4"])
    described = f".quant_state.bitsandbytes__{kind}"

    def read(stored: Stored) -> QuantizedWeight:
        state = json.loads(bytes(stored.get(described, [torch.uint8]).tolist()))
        count, block = math.prod(stored.shape), state["blocksize"]
        if tuple(state["shape"]) != stored.shape:
            raise FusewrightError(
                f"{stored.stem} has the shape {state['shape']}, and should have {list(stored.shape)}."
            )
        # Blocks run on from one output to the next, and the bytes may be stored in any dtype.
        wanted = math.ceil(count / 2 / stored.get("", (torch.uint8, *FLOATS)).itemsize)
        pairs = stored.get("", (torch.uint8, *FLOATS), (wanted, 1), (1, wanted)).flatten().view(torch.uint8)
        codes = packed(torch.stack([pairs >> 4, pairs & 15], -1).flatten()[:count].view(stored.shape))
        blocks = math.ceil(count / block)
        if inner := state.get("nested_blocksize"):
            values = stored.get(".nested_quant_map", FLOATS, [256])[
                stored.get(".absmax", [torch.uint8], [blocks]).int()
            ]
            factors = stored.get(".nested_absmax", FLOATS, [math.ceil(blocks / inner)]).repeat_interleave(inner)
            scales = values * factors[:blocks] + state["nested_offset"]
        else:
            scales = stored.get(".absmax", FLOATS, [blocks])
        scales = scales[torch.arange(0, count, math.gcd(block, stored.shape[-1]), device="cpu") // block]
        table = stored.get(".quant_map", FLOATS, [16])
        return stored.weight("table", codes, scales.view(*stored.shape[:-1], -1), table=table)

    return Format(read, (".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", described))


FORMATS: dict[str, Callable[[Settings], Format]] = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _block_fp8,
    "mxfp4": _mxfp4,
    "bitsandbytes": _bitsandbytes,
}
