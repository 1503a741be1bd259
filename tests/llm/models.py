"""Tiny models of many families, and the comparison with `transformers`. They have equal sizes, and so share kernels."""

import torch
import transformers

import fusewright
from fusewright.llm.methods import engine_of

VOCABULARY, WINDOW = 160, 24
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # at the default a model repeats one token, and agreeing on that shows little
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_ALL_HEADS = {"num_key_value_heads": 4}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16, "attn_implementation": "eager", **_MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 16, **_MIXED},
    "phi3": {},
    "olmo2": {},
    "granite": {"attention_multiplier": 0.2, "logits_scaling": 2.0},
    "cohere": {"logit_scale": 1.0},
    "starcoder2": {"sliding_window": WINDOW},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.2},
    "mixtral": {"num_local_experts": 4, **_EXPERTS},
    "qwen3_moe": {"num_experts": 4, **_EXPERTS},
    "gpt_oss": {"num_local_experts": 4, "rope_parameters": {"rope_type": "default"}, **_EXPERTS, **_MIXED},
    "deepseek_v3": {
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        **_EXPERTS,
        **_ALL_HEADS,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def tiny(family="llama", device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(SIZES | FAMILIES.get(family, {}) | changes))
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).to(device).eval()


def prompts(*lengths, device="cpu", vocabulary=VOCABULARY):
    """Padded on the left."""
    generator, width = torch.Generator().manual_seed(sum(lengths)), max(lengths)
    mask = torch.tensor([[0] * (width - length) + [1] * length for length in lengths])
    ids = torch.randint(2, vocabulary, mask.shape, generator=generator) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


def seeded(model, **arguments):
    """The result of a call, and the state in which it leaves the generator."""
    torch.manual_seed(7)
    result = model.generate(**arguments)
    return result, torch.cuda.get_rng_state() if model.device.type == "cuda" else torch.get_rng_state()


def assert_ran_compiled(jitted):
    engine = engine_of(jitted)
    assert "ran on Fusewright's engine" in engine.route, engine.route
    assert fusewright.last_run(jitted.generate).kernels


def assert_generates_alike(model, jitted, because=None, **arguments):
    """On the engine, or with `because`, in the loop of `transformers` for that reason."""
    (expected, expected_state), (actual, state) = seeded(model, **arguments), seeded(jitted, **arguments)
    assert getattr(actual, "sequences", actual).tolist() == getattr(expected, "sequences", expected).tolist()
    assert torch.equal(state, expected_state)
    if because:
        assert because in engine_of(jitted).route
    else:
        assert_ran_compiled(jitted)
    return actual, expected
