"""Quantized models: made by `quantize`, read from each format's checkpoints, saved, compiled and exported."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fusewright
from fusewright import FusewrightError
from fusewright.llm import from_pretrained, quantize
from fusewright.llm.quantized.layers import QuantizedModule
from tests.llm import checkpoints
from tests.llm.models import prompts, tiny

IDS = torch.arange(2, 14)[None]


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def libraries(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(checkpoints.LIBRARIES)])
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("auto_gptq", "awq")]:
        del sys.modules[name]


def assert_same_logits(model, reference, tolerance=2e-4):
    for ids in IDS, IDS[:, :1]:  # experts take another way for few tokens
        torch.testing.assert_close(model(ids).logits, reference(ids).logits, rtol=tolerance, atol=tolerance)


def quantized_weights(model):
    modules = [(path, x) for path, x in model.named_modules() if isinstance(x, QuantizedModule)]
    return {f"{path}.{name}": weight for path, module in modules for name, weight in module.quantized.items()}


def schedulers(compiled):
    return {kernel.scheduler for kernel in fusewright.last_run(compiled).kernels}


@pytest.mark.parametrize("name", checkpoints.WRITERS)
def test_a_checkpoint_gives_the_logits_of_its_own_library(name, tmp_path, libraries):
    family, write = checkpoints.WRITERS[name]
    source = write(tiny(family), tmp_path) or tmp_path / "dense"
    model, info = from_pretrained(tmp_path / "quantized", dtype=torch.float32, output_loading_info=True)
    assert len(quantized_weights(model)) >= 4 and not info["unexpected_keys"]
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    if "nf4" in name or name == "mxfp4":
        with pytest.raises(FusewrightError, match="are not saved"):
            model.save_pretrained(tmp_path / "again")
    else:
        model.save_pretrained(tmp_path / "again")
        assert_same_logits(from_pretrained(tmp_path / "again"), model, tolerance=1e-5)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("llama", "int4"), ("gpt2", "int8"), ("mixtral", "fp8"), ("qwen3_moe", "INT8"), ("gpt_oss", "int4")],
)
def test_quantize_rounds_to_nearest_and_saves(family, scheme, tmp_path):
    dense = tiny(family, tie_word_embeddings=True)
    model = copy.deepcopy(dense)
    assert quantize(model, scheme, head=True) is model
    weights = quantized_weights(model)
    assert "lm_head.weight" in weights and not any(x.ndim == 3 for x in model.parameters())
    for name, weight in weights.items():
        path, _, own = name.rpartition(".")
        error = getattr(model.get_submodule(path), own) - dense.get_parameter(name)
        error = (
            error.mT if family == "gpt2" and "head" not in name or own != "weight" and family == "gpt_oss" else error
        )
        steps = error.unflatten(-1, (-1, weight.group_size)) / weight.scales[..., None]
        assert weight.group_size == min(weight.width, 128) and steps.abs().max() <= (16 if scheme == "fp8" else 0.501)
    model.save_pretrained(tmp_path / "a model", max_shard_size="100KB")
    loaded = from_pretrained(tmp_path / "a model")
    assert type(loaded) is type(dense) and quantized_weights(loaded).keys() == weights.keys()
    assert_same_logits(loaded, model, tolerance=1e-5)


@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_compressed_tensors_reads_what_is_saved(scheme, tmp_path, libraries):
    (model := quantize(tiny(), scheme)).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    compressor = checkpoints.library("compressed_tensors.compressors").ModelCompressor
    quantization = checkpoints.library("compressed_tensors.quantization")
    config, theirs = quantization.QuantizationConfig.model_validate(settings), tiny()
    quantization.apply_quantization_config(theirs, config)
    (compressor := compressor(quantization_config=config)).compress_model(theirs)
    theirs.load_state_dict(load_file(tmp_path / "model.safetensors"))
    compressor.decompress_model(theirs)
    assert_same_logits(theirs, model)


def test_an_unquantized_checkpoint_just_loads(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, attn_implementation="eager", use_cache=False, dtype=torch.float64)
    assert not quantized_weights(loaded) and not loaded.config.use_cache
    assert_same_logits(loaded, model.double())


UP, EXPERT = "model.layers.1.self_attn.o_proj.weight", "model.layers.0.mlp.experts.2.up_proj.weight"
FAULTS = {
    "quantized with 'hqq'": lambda state, settings: settings.update(quant_method="hqq"),
    "num_bits=3": lambda state, settings: settings["config_groups"]["group_0"]["weights"].update(num_bits=3),
    "format='nvfp4-pack-quantized'": lambda state, settings: settings.update(format="nvfp4-pack-quantized"),
    f"lacks the tensor {UP}_scale": lambda state, settings: state.pop(f"{UP}_scale"),
    f"lacks the tensor {UP}_packed": lambda state, settings: state.pop(f"{UP}_packed"),
    f"lacks the tensor {EXPERT}": lambda state, settings: [state.pop(x) for x in list(state) if x.startswith(EXPERT)],
    "lacks the tensor model.norm.weight": lambda state, settings: state.pop("model.norm.weight"),
    f"{UP}_packed has the shape": lambda state, settings: state.update({f"{UP}_packed": state[f"{UP}_packed"][1:]}),
    f"{UP}_scale has the dtype": lambda state, settings: state.update({f"{UP}_scale": state[f"{UP}_scale"].int()}),
    "model.norm.weight has the shape": lambda state, settings: state.update({"model.norm.weight": torch.ones(3)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(message, tmp_path):
    quantize(tiny("qwen3_moe"), "int4").save_pretrained(tmp_path)
    state, config = load_file(tmp_path / "model.safetensors"), json.loads((tmp_path / "config.json").read_text())
    FAULTS[message](state := {name: x.clone() for name, x in state.items()}, config["quantization_config"])
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FusewrightError, match=message):
        from_pretrained(tmp_path)


def test_a_refusal_of_quantize_leaves_the_model_dense():
    model = tiny(intermediate_size=96)
    for arguments, message in [
        ({"scheme": "int3"}, "no scheme 'int3'"),
        ({"scheme": "int4", "group_size": 0}, "positive integer"),
        ({"scheme": "int4", "group_size": 64}, "down_proj.weight has 96 inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize(model, **arguments)
    assert not quantized_weights(model)
    assert {x.group_size for x in quantized_weights(quantize(model, "int4")).values()} == {64, 32}
    with pytest.raises(ValueError, match="no dense linear layer left"):
        quantize(model, "int8")


def test_any_module_and_any_width():
    layer, x = torch.nn.Linear(13, 5), torch.randn(2, 13)
    want = layer(x)
    torch.testing.assert_close(quantize(layer, "int4", group_size=13)(x), want, rtol=0, atol=0.2)
    assert layer.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("family", "scheme"), [("llama", "int4"), pytest.param("gpt_oss", "int8", marks=pytest.mark.slow)]
)
def test_generate(family, scheme, device):
    model = quantize(tiny(family, device), scheme, head=True)
    arguments = prompts(5, device=device) | {"max_new_tokens": 8, "do_sample": False}
    want, compiled = model.generate(**arguments), fusewright.jit(model)
    for _ in range(3):
        assert torch.equal(compiled.generate(**arguments), want)
    assert device == "cuda" or "quantized_product" in schedulers(compiled.generate)


def test_lora_on_top():
    import peft

    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(quantize(tiny(num_hidden_layers=1), "int4"), settings)
    with torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    assert all(x.grad.any() for name, x in model.named_parameters() if "lora" in name)
    compiled = fusewright.jit(model.eval(), strict=True)
    for _ in range(4):
        got = compiled(IDS, use_cache=False).logits
    torch.testing.assert_close(got, model(IDS).logits, rtol=1e-3, atol=1e-3)
    assert "quantized_product" in schedulers(compiled)
    with pytest.raises(FusewrightError, match="Leave an adapter unmerged"):
        model.merge_and_unload()


@pytest.mark.slow
def test_loading_needs_little_more_than_the_packed_size(tmp_path):
    """In AWQ's layout, which takes the most converting."""
    with torch.device("meta"):
        model = tiny(device="meta", hidden_size=1024, intermediate_size=4096, num_hidden_layers=32).half()
    state = {name: torch.ones(x.shape, dtype=x.dtype) for name, x in model.state_dict().items() if "_proj" not in name}
    for name, (n, k) in ((name, x.shape) for name, x in model.state_dict().items() if "_proj" in name):
        shapes = {"qweight": (k, n // 8), "qzeros": (k // 64, n // 8), "scales": (k // 64, n)}
        for own, shape in shapes.items():
            state[name.replace("weight", own)] = torch.ones(shape, dtype=torch.half if "scale" in own else torch.int32)
    checkpoints.save(model, tmp_path, state, {"quant_method": "awq", "group_size": 64})
    code = """if True:
        import re, sys, transformers
        from fusewright.llm import from_pretrained
        transformers.LlamaForCausalLM
        def kibibytes(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = kibibytes("VmRSS")
        model = from_pretrained(sys.argv[1], dtype="float16")
        print(1024 * (kibibytes("VmHWM") - before))
    """
    growth = int(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    assert growth <= 1.3 * sum(x.nbytes for x in state.values())
