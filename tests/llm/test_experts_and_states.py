"""A decode step of a mixture of experts or of a hybrid model calls no fallback, and gives `transformers`' tokens."""

import pytest
import torch

import fusewright
from tests.frontend.door import steps_of
from tests.llm.models import assert_generates_alike, prompts, tiny

FAMILIES = {
    "qwen3_moe": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
    "mixtral": {},
    "deepseek_v3": {"n_routed_experts": 8, "n_group": 4, "topk_group": 2},
    "gpt_oss": {},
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


def calls_of_a_decode_step(jitted, rows, device):
    """A further token is one more decode step, with its greedy choice."""
    arguments = prompts(*[5] * rows, device=device)
    (_, _, fewer), (_, _, more) = (
        steps_of(lambda n: jitted.generate(**arguments, max_new_tokens=n), n) for n in (4, 5)
    )
    return more - fewer


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_decode_step_has_no_fallback(family, device):
    model = tiny(family, device, **FAMILIES[family])
    jitted = fusewright.jit(model)
    with torch.no_grad():
        assert_generates_alike(model, jitted, **prompts(5, device=device), max_new_tokens=12)
        assert calls_of_a_decode_step(jitted, 1, device) == 0, fusewright.last_run(jitted.generate).fallbacks
