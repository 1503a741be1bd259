"""Unmodified `transformers` and `peft` models, tiny and with random weights."""

import copy
import warnings
import weakref

import pytest
import torch
from torch.testing import assert_close

from fusewright import jit

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}


def decoder(device="cpu", kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, num_key_value_heads=2, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def tokens(model, length):
    return torch.randint(3, 64, (1, length), device=model.device)


def static_cache(model):
    return transformers.StaticCache(config=model.config, max_cache_len=32)


def decode(jitted, model, cache, steps):
    """Decode beside `model`, which has a copy of the cache. Returns the arguments for one more step."""
    model(tokens(model, 3), past_key_values=cache)
    other = copy.deepcopy(cache)
    for _ in range(steps):
        got, expected = jitted(ids := tokens(model, 1), past_key_values=cache), model(ids, past_key_values=other)
        assert type(got) is type(expected) and list(got) == list(expected) and got.past_key_values is cache
        assert_close(got.logits, expected.logits)
    assert_close(cache.layers[0].keys, other.layers[0].keys)
    return {"input_ids": tokens(model, 1), "past_key_values": cache}


def test_static_cache(device, compiled, recordings):
    model = decoder(device)
    f = jit(model, strict=True)
    for _ in range(2):
        step = decode(f, model, static_cache(model), 4)
        compiled(f, step["input_ids"], past_key_values=step["past_key_values"])
    assert len(recordings()) == 2
    keys = weakref.ref(step.pop("past_key_values").layers[0].keys)
    assert keys() is None


def test_dynamic_cache(device, compiled, recordings):
    model = decoder(device)
    f = jit(model, strict=True)
    step = decode(f, model, transformers.DynamicCache(config=model.config), 20)
    compiled(f, step["input_ids"], past_key_values=step["past_key_values"])
    assert len(recordings()) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("make", [static_cache, lambda model: transformers.DynamicCache(config=model.config)])
def test_sliding_window_cache(make, compiled, recordings):
    model = decoder(kind="mistral", sliding_window=8)
    f = jit(model, strict=True)
    step = decode(f, model, make(model), 24)
    compiled(f, step["input_ids"], past_key_values=step["past_key_values"])
    assert len(recordings()) <= 7


def t5():
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    return model, lambda length: tokens(model, length)


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    settings = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=64, num_mel_bins=8, d_model=32, max_source_positions=20, **settings)
    config.begin_suppress_tokens = None
    return transformers.WhisperForConditionalGeneration(config), lambda length: torch.randn(1, 8, 40)


@pytest.mark.slow
@pytest.mark.parametrize("make", [t5, whisper])
def test_own_loop_of_an_encoder_and_decoder(make, compiled, recordings):
    model, make_input = make()
    reference, settings = copy.deepcopy(model.eval()), {"max_new_tokens": 12, "min_new_tokens": 12}
    model.forward = jit(model.forward, strict=True)
    for length in range(5, 11):
        before, x = len(recordings()), make_input(length)
        assert torch.equal(compiled(model.generate, x, **settings), reference.generate(x, **settings))
    assert len(recordings()) == before


def test_prefill_returns_a_new_cache(compiled):
    model = decoder()
    f, mask = jit(model, strict=True), torch.ones(1, 5, dtype=torch.long)
    first = [f(tokens(model, 5), attention_mask=mask) for _ in range(3)][-1]
    got, expected = compiled(f, ids := tokens(model, 5), attention_mask=mask), model(ids, attention_mask=mask)
    assert got.past_key_values is not first.past_key_values
    ids = tokens(model, 1)
    assert_close(*(model(ids, past_key_values=each.past_key_values).logits for each in (got, expected)))


def test_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = decoder(max_position_embeddings=10, rope_parameters=rope, initializer_range=0.5)
    f = jit(copy.deepcopy(model))
    step = decode(f, model, static_cache(model), 4)
    assert f.is_compiled(step["input_ids"], past_key_values=step["past_key_values"])
    with warnings.catch_warnings(action="ignore"):  # past its length, it reads a value that changes with each step
        decode(f, model, static_cache(model), 20)


def test_bert_with_masks(device, settle):
    model = transformers.BertModel(transformers.BertConfig(**SIZES)).to(device).eval()
    f = jit(model, strict=True)
    for mask in ([1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 0]):
        settle(f, model, tokens(model, 4), attention_mask=torch.tensor([mask], device=device))


def test_bert_at_any_shape(device, compiled, recordings):
    model = transformers.BertModel(transformers.BertConfig(**SIZES)).to(device).eval()
    f = jit(model, strict=True)
    for number, (batch, length) in enumerate([(2, 5), (3, 7), (4, 9), (2, 17), (5, 33)]):
        ids = torch.randint(64, (batch, length), device=device)
        mask = (torch.arange(length) < torch.arange(2, batch + 2)[:, None]).to(device).long()
        got = f(ids, attention_mask=mask) if number < 2 else compiled(f, ids, attention_mask=mask)
        assert_close(got, model(ids, attention_mask=mask))
    assert len(recordings()) == 2


def test_adapters_switched_disabled_and_merged(settle):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(decoder(), config, adapter_name="a")
    model.add_adapter("b", copy.deepcopy(config))
    f, ids = jit(model.eval(), strict=True), tokens(model, 4)
    settle(f, model, ids, use_cache=False)
    f.set_adapter("b")
    settle(f, model, ids, use_cache=False)
    with model.disable_adapter():
        settle(f, model, ids, use_cache=False)
    model.merge_adapter()
    settle(f, model, ids, use_cache=False)
    model.unmerge_adapter()
    settle(f, model, ids, use_cache=False)


@pytest.mark.slow
def test_generate_with_prompts_of_new_lengths(device, compiled, recordings):
    model, reference = decoder(device), decoder(device)
    model.forward = jit(model.forward)
    settings = {"cache_implementation": "static", "max_cache_len": 32, "max_new_tokens": 5, "min_new_tokens": 5}
    for length in range(2, 16):
        ids = tokens(model, length)
        expected = reference.generate(ids, disable_compile=True, **settings)
        assert torch.equal(compiled(model.generate, ids, **settings), expected)
    assert len(recordings()) < 14
