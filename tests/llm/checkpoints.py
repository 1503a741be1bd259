"""Checkpoints that each format's own library writes. Each comes with a twin of that library's dense weights."""

import importlib
import json
import sys
import types
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

# `make setup` installs the libraries here. They stay off the path, or transformers and peft would start to use them.
LIBRARIES = Path(sys.prefix, "formats")


def library(name):
    """The packages above a module are not run: those of AutoGPTQ and AutoAWQ import an older transformers."""
    if not (LIBRARIES / (top := name.partition(".")[0])).exists():
        pytest.skip(f"needs {top}")
    for depth in range(1, name.count(".") + 1) if top in ("auto_gptq", "awq") else ():
        package = types.ModuleType(".".join(parts := name.split(".")[:depth]))
        package.__path__ = [str(LIBRARIES.joinpath(*parts))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def write(model, folder, settings, convert, shards=2):
    """`convert(weight)` gives a layer's tensors by their suffixes, and the dense weight that they stand for."""
    state, dense = revert_weight_conversion(model, model.state_dict()), {}
    for name in [name for name in state if name.split(".")[-2].endswith(("_proj", "w1", "w2", "w3"))]:
        if name.endswith(".weight"):
            tensors, dense[name] = convert(state.pop(name))
            state |= {name.removesuffix("weight") + suffix: x for suffix, x in tensors.items()}
    save(model, folder / "quantized", state, settings, shards)
    rest = {name: x for name, x in revert_weight_conversion(model, model.state_dict()).items() if name not in dense}
    save(model, folder / "dense", rest | {name: x.to(model.dtype) for name, x in dense.items()})


def save(model, folder, state, settings=None, shards=1):
    folder.mkdir(exist_ok=True)
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    # The tensors of one layer end up in different files.
    files = {name: f"model-{number % shards}.safetensors" for number, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: x.contiguous().clone() for name, x in state.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def compressed_tensors(model, folder, layout, **weights):
    quantization = library("compressed_tensors.quantization")
    compressor = library("compressed_tensors.compressors").BaseCompressor.get_value_from_registry(layout)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**weights))

    def convert(weight):
        rows, columns = weights.get("block_structure") or (1, weights.get("group_size") or weight.shape[1])
        rows = weight.shape[0] if weights["strategy"] == "tensor" else rows
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        extremes = [
            x.flatten() if weights["strategy"] == "tensor" else x for x in (blocks.amin((1, 3)), blocks.amax((1, 3)))
        ]
        scale, zero = library("compressed_tensors.quantization.utils").calculate_qparams(*extremes, scheme.weights)
        tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    write(model, folder, {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}, convert)


def _linear_with_groups(weight, bits, group, symmetric, shuffled=False):
    """A layer whose weight lies on the grid of some scales and zeros, which come with it."""
    (n, k), top = weight.shape, 2**bits
    groups = (torch.randperm(k) if shuffled else torch.arange(k)).int() // group
    scales = ((torch.rand(n, k // group) + 1) * 0.4 / top).half().float()
    zeros = torch.full_like(scales, top // 2) if symmetric else torch.randint_like(scales, top // 4, top * 3 // 4)
    linear = torch.nn.Linear(k, n, bias=False)
    linear.weight.data = (torch.randint(top, (n, k)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros, groups


def gptq(model, folder, bits, desc_act, sym):
    def convert(weight):
        layer = library("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear(bits, 32, *weight.mT.shape, bias=False)
        layer.pack(*_linear_with_groups(weight, bits, 32, sym, desc_act))
        tensors = {name: x.clone() for name, x in layer.state_dict().items()} | {"bias": torch.zeros(len(weight))}
        return tensors, layer.float()(torch.eye(weight.shape[1])).T

    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": desc_act, "sym": sym}
    write(model, folder, settings, convert)


def awq(model, folder):
    def convert(weight):
        linear, scales, zeros, _ = _linear_with_groups(weight, 4, 32, symmetric=False)
        layer = library("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(linear, 4, 32, False, scales.T, zeros.T)
        unpack = library("awq.utils.packing_utils").dequantize_gemm
        return layer.state_dict(), unpack(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T

    write(model, folder, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, convert)


def bitsandbytes(model, folder, nested):
    functional = library("bitsandbytes.functional")

    def convert(weight):
        codes, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=nested)
        tensors = {"weight": codes} | {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
        return tensors, functional.dequantize_4bit(codes, state)

    write(model, folder, {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, convert)


def block_fp8(model, folder):
    """`transformers` is this format's reader, and without a GPU it gives the dense weights."""

    def convert(weight):
        scales = torch.rand(len(weight) // 16, weight.shape[1] // 32) / 400
        return {"weight": (weight * 400).to(torch.float8_e4m3fn), "weight_scale_inv": scales}, weight

    write(
        model, folder, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}, convert
    )
    return folder / "quantized"


def mxfp4(model, folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense, state = model.state_dict(), model.state_dict()
    for name in [name for name in state if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, k, n = state.pop(name).shape
        blocks = state[f"{name}_blocks"] = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = state[f"{name}_scales"] = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=model.dtype)
    save(model, folder / "quantized", state, {"quant_method": "mxfp4"})
    save(model, folder / "dense", dense)


_packed = partial(compressed_tensors, layout="pack-quantized")
_float = partial(compressed_tensors, layout="float-quantized", type="float")
# By name, the family of the model and its writer.
WRITERS = {
    "int4": ("llama", partial(_packed, num_bits=4, strategy="group", group_size=32)),
    "int4 with zeros": ("qwen2", partial(_packed, num_bits=4, strategy="group", group_size=32, symmetric=False)),
    "int4 experts": ("mixtral", partial(_packed, num_bits=4, strategy="group", group_size=64)),
    "int8 with zeros": ("llama", partial(_packed, num_bits=8, strategy="channel", symmetric=False)),
    "plain int8": ("llama", partial(compressed_tensors, layout="int-quantized", num_bits=8, strategy="channel")),
    "fp8": ("llama", partial(_float, strategy="tensor")),
    "fp8 in ragged blocks": ("qwen3_moe", partial(_float, strategy="block", block_structure=[48, 96])),
    "gptq": ("qwen3_moe", partial(gptq, bits=4, desc_act=False, sym=True)),
    "gptq with an order": ("llama", partial(gptq, bits=4, desc_act=True, sym=False)),
    "gptq of 8 bits": ("llama", partial(gptq, bits=8, desc_act=True, sym=False)),
    "awq": ("qwen2", awq),
    "block fp8": ("qwen3_moe", block_fp8),
    "mxfp4": ("gpt_oss", mxfp4),
    "nf4": ("llama", partial(bitsandbytes, nested=False)),
    "nested nf4": ("llama", partial(bitsandbytes, nested=True)),
}
