"""The four ops that fuse, called eagerly."""

import pytest
import torch
import transformers
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import fusewright
from fusewright import ops
from tests.ops import samples
from tests.ops.references import DTYPES, assert_agrees

ROPE = "apply_rope_with_cos_sin_cache_inplace"
NAMES = ["fused_add_rmsnorm", "fused_qk_norm_rope", ROPE, "logits_bitmask"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_float64(target, name, dtype):
    assert_agrees(name, *getattr(samples, name)(target, dtype))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("fused_add_rmsnorm", {"tokens": (2, 3), "hidden": 77}),
        ("fused_add_rmsnorm", {"tokens": ()}),
        ("fused_add_rmsnorm", {"tokens": (0,)}),
        ("fused_qk_norm_rope", {"is_neox": False, "yarn": (4.0, 3.0, 9.0, 1.2)}),
        ("fused_qk_norm_rope", {"size": 2, "tokens": 1}),
        (ROPE, {"rotary": 12, "is_neox": False}),
        (ROPE, {"rotary": 16, "tokens": 1}),
        ("logits_bitmask", {"vocabulary": 128, "masks_rows": True}),
        ("logits_bitmask", {"vocabulary": 7}),
        ("logits_bitmask", {"masks_rows": True, "target": 333}),
    ],
    ids=str,
)
def test_variants(target, name, case):
    assert_agrees(name, *getattr(samples, name)(target, torch.float32, **case))


def test_indices_out_of_range_stay_inside(target):
    positions, *rest = getattr(samples, ROPE)(target, torch.float32)
    positions[1], positions[3] = -(1 << 30), 1 << 30
    assert_agrees(ROPE, positions, *rest)
    *rest, d2t = samples.logits_bitmask(target, torch.float32, masks_rows=True, target=333)
    d2t[5], d2t[9] = -6, 1 << 40
    assert_agrees("logits_bitmask", *rest, d2t)


@pytest.mark.parametrize("name", NAMES)
def test_a_new_number_of_tokens_compiles_nothing(target, name, monkeypatch):
    def call(tokens):
        assert_agrees(name, *getattr(samples, name)(target, torch.float32, (tokens,) if "add" in name else tokens))

    call(5)
    monkeypatch.delattr("fusewright.runtime.compiled.Compiled")
    before = fusewright.stats()
    for tokens in 1, 2, 33:
        call(tokens)
    after = fusewright.stats()
    assert (after.kernels_compiled, after.disk_hits) == (before.kernels_compiled, before.disk_hits)


@pytest.mark.parametrize("yarn", [False, True])
def test_rope_agrees_with_qwen3(device, yarn):
    rope = {"rope_type": "default", "rope_theta": 10000.0}
    rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024} if yarn else {}
    rotary = qwen3.Qwen3RotaryEmbedding(
        transformers.Qwen3Config(head_dim=32, rope_parameters=rope, max_position_embeddings=4096)
    ).to(device)
    # 1024 positions take pair 2.8 round 32 times, and pair 8.8 once.
    extra = (4.0, 2.0, 9.0, rotary.attention_scaling) if yarn else ()
    qkv, *args = samples.fused_qk_norm_rope(device, torch.float32, yarn=extra)
    positions, heads = args[9].mul_(100), qkv.unflatten(1, (-1, 32))
    normed = []
    for x, weight in zip((heads[:, :4], heads[:, 4:6]), args[5:7], strict=True):
        norm = qwen3.Qwen3RMSNorm(32, 1e-6)
        norm.weight = torch.nn.Parameter(weight, requires_grad=False)
        normed.append(norm(x))
    cos, sin = (x[0] for x in rotary(qkv, torch.arange(4096, device=device)[None]))
    expected = torch.cat(qwen3.apply_rotary_pos_emb(*normed, cos[positions], sin[positions]), 1)

    ops.fused_qk_norm_rope(qkv, *args)
    torch.testing.assert_close(heads[:, :6], expected, rtol=0, atol=2e-3)  # a frequency's last bit, times the position
    getattr(ops, ROPE)(positions, *(x.flatten(1) for x in normed), 32, torch.cat([cos[:, :16], sin[:, :16]], 1))
    torch.testing.assert_close(torch.cat(normed, 1), expected)


def test_partial_interleaved_rope_agrees_with_gptj(device):
    positions, query, key, size, _, _ = getattr(samples, ROPE)(device, torch.float32)
    sin, cos = gptj.create_sinusoidal_positions(40, 12).to(device).chunk(2, -1)
    expected = query.unflatten(1, (-1, size)).clone()
    expected[..., :12] = gptj.apply_rotary_pos_emb(expected[None, ..., :12], sin[None, positions], cos[None, positions])
    getattr(ops, ROPE)(positions, query, key, size, torch.cat([cos, sin], 1), is_neox=False)
    torch.testing.assert_close(query, expected.flatten(1))


def test_bitmask_agrees_with_xgrammar():
    xgrammar = pytest.importorskip("xgrammar")
    vocabulary = [f"{number}" for number in range(150)] + list("abcdefghij") + ["</s>"]
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[160]))
    bitmask = xgrammar.allocate_token_bitmask(3, len(vocabulary))
    for row, pattern in enumerate(["1[0-9]*", "[a-e]+", "[3-9]1|j"]):
        xgrammar.GrammarMatcher(compiler.compile_regex(pattern)).fill_next_token_bitmask(bitmask, row)
    for rows, token_mask in (None, None), ([0, 2], torch.tensor([1, 0, 1], dtype=torch.int32)):
        logits = torch.randn(3, len(vocabulary))
        expected = logits.clone()
        xgrammar.apply_token_bitmask_inplace(expected, bitmask, indices=rows)
        ops.logits_bitmask(logits, bitmask, token_mask)
        assert torch.equal(logits, expected) and 0 < logits[0].isfinite().sum() < len(vocabulary)
