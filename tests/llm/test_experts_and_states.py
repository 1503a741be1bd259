"""A decode step of a mixture of experts or of a hybrid model calls no fallback, and gives `transformers`' tokens."""

import copy
from functools import partial
from inspect import signature

import pytest
import torch
import transformers

import fusewright
from tests.frontend.door import steps_of
from tests.llm.models import FAMILIES as BASES
from tests.llm.models import assert_generates_alike, prompts, tiny

FAMILIES = {
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "mixtral": {},
    "deepseek_v2": BASES["deepseek_v3"],  # its RoPE multiplies complex numbers
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 4, "topk_group": 2},
    "gpt_oss": {"layer_types": ["full_attention"] * 2},  # a sliding cache counts in Python, which `jit` cannot follow
    "qwen3_next": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 8, "state_size": 16, "n_groups": 2, "chunk_size": 8},
}


# The engine leaves Jamba to the loop of `transformers`, since its layers cannot take a prompt in pieces.
ON_THE_ENGINE = ["qwen3_moe", "mamba2"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ON_THE_ENGINE)
def test_a_further_token_of_generate_costs_no_fallback(family, device):
    model = tiny(family, device, **FAMILIES[family])
    jitted, arguments = fusewright.jit(model), prompts(5, device=device)
    assert_generates_alike(model, jitted, **arguments, max_new_tokens=12)
    fewer, more = (steps_of(partial(jitted.generate, **arguments, max_new_tokens=count))[2] for count in (4, 5))
    assert fewer == more


@pytest.mark.slow
@pytest.mark.parametrize(("family", "door"), [*((x, "jit") for x in FAMILIES), ("jamba", "dynamo")])
@torch.no_grad()
def test_a_decode_step_has_no_fallback(family, door, device, fresh_dynamo):
    model = tiny(family, device, **FAMILIES[family])
    name = next(x for x in ("cache", "past_key_values", "cache_params") if x in signature(model.forward).parameters)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    token = model(prompts(3, device=device)["input_ids"], **{name: cache}).logits[:, -1:].argmax(-1)
    other = copy.deepcopy(cache)
    step = fusewright.jit(model, strict=True) if door == "jit" else torch.compile(model, backend="fusewright")
    for _ in range(5):
        got, launches, fallbacks = steps_of(partial(step, token, **{name: cache}))
        want = model(token, **{name: other}).logits
        torch.testing.assert_close(got.logits, want, rtol=1e-3, atol=1e-3)
        token = want.argmax(-1)
        assert torch.equal(got.logits.argmax(-1), token)
    assert launches and not fallbacks, fusewright.last_run(step).fallbacks
