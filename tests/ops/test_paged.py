"""Attention over a paged cache."""

from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as deepseek

import fusewright
from fusewright import devices, ops
from fusewright.devices.cuda.device import CudaDevice
from fusewright.program.program import CallStep
from tests.emulation import EmulatedCard
from tests.ops import samples
from tests.ops.references import DTYPES, assert_agrees
from tests.support import compiled_trace, schedulers_of

NAMES = ["attention_inplace", "mla_inplace"]
SLOW = pytest.mark.slow


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_agrees_with_float64(target, name, dtype):
    args = getattr(samples, name)(target, dtype)
    assert_agrees(name, *args)
    before = fusewright.stats().kernels_compiled
    for sequences in samples.DECODE, ((290, 2),), ((130, 0), (260, 50)):
        assert_agrees(name, *getattr(samples, name)(target, dtype, sequences))
    assert fusewright.stats().kernels_compiled == before


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("attention_inplace", {"size": 128, "heads": (4, 1), "page_size": 16}),
        pytest.param("attention_inplace", {"size": 72, "heads": (1, 1), "page_size": 3}, marks=SLOW),
        pytest.param("attention_inplace", {"size": 256, "heads": (2, 1), "page_size": 1}, marks=SLOW),
        pytest.param("attention_inplace", {"size": 20, "heads": (5, 1)}, marks=SLOW),
        pytest.param("mla_inplace", {"widths": (512, 64), "heads": 16}, marks=SLOW),
    ],
    ids=str,
)
def test_shapes(target, name, case):
    for sequences in ((270, 1),), ((30, 7), (0, 1), (2, 31)):
        assert_agrees(name, *getattr(samples, name)(target, torch.bfloat16, sequences, padding=1, **case))


@pytest.mark.parametrize(("window", "soft_cap", "sinks"), [pytest.param(20, None, False, marks=SLOW), (1, 3.0, True)])
def test_window_soft_cap_and_sinks(target, window, soft_cap, sinks):
    for sequences in samples.MIXED, samples.DECODE:
        args = samples.attention_inplace(target, torch.bfloat16, sequences)
        assert_agrees("attention_inplace", *args, window, soft_cap, torch.randn(6, device=target) if sinks else None)


@pytest.mark.parametrize("extras", [(), pytest.param((20, 1.5, True), marks=SLOW)], ids=["plain", "window-cap-sinks"])
def test_a_compiled_decode_step_finds_the_slots_appends_and_attends(target, extras):
    args = samples.attention_inplace(target, torch.bfloat16, (*samples.DECODE, (9, 0)), padding=1)
    args += (*extras[:2], torch.randn(6, device=target)) if extras else ()

    def run(*given):
        written = [(x, x.clone()) for x in (*given[3:5], given[8])]
        compiled, call = compiled_trace(ops.attention_inplace, *given, options={"check": True})
        for x, before in written:
            x.copy_(before)
        call()
        assert schedulers_of(compiled)[-1] == "attention" and len(schedulers_of(compiled)) <= 4
        assert not any(isinstance(step, CallStep) for stage in compiled.program.stages for step in stage.steps)

    assert_agrees("attention_inplace", *args, run=run)


@SLOW
def test_caches_that_share_their_pages(target):
    q, k, v, *caches, table, lengths, starts, output, scale = samples.attention_inplace(target, torch.float32)
    assert_agrees(
        "attention_inplace", q, k, v, *torch.stack(caches, 1).unbind(1), table, lengths, starts, output, scale
    )


def test_a_file_that_calls_the_op_with_its_first_schema_runs():
    """The file is never made again. Its model calls `attention_inplace` with a scale of 0.25."""
    loaded = fusewright.load(Path(__file__).parents[1] / "aot" / "paged_format1.fw")
    data = [torch.randn(shape) for shape in [(3, 4, 16), *[(3, 2, 16)] * 2, *[(4, 4, 2, 16)] * 2]]
    batch = [torch.tensor(x, dtype=torch.int32) for x in ([[2, 0], [1, 3]], [6, 3], [0, 2, 3])]
    assert_agrees("attention_inplace", *data, *batch, torch.randn(3, 4, 16), 0.25, run=lambda *x: loaded(*x[:-1]))


def test_scores_that_keep_growing(target):
    q, k, *rest = samples.attention_inplace(target, torch.float16, ((0, 150),))
    q.abs_(), k.abs_().mul_(torch.linspace(0, 30, len(k), device=target)[:, None, None])
    assert_agrees("attention_inplace", q, k, *rest)


def test_misaligned_tensors_and_long_indices(target):
    q, *rest, output, scale = samples.attention_inplace(target, torch.bfloat16, samples.DECODE)
    shifted = torch.empty(q.numel() + 1, dtype=q.dtype, device=target).zero_()[1:].view_as(q).copy_(q)
    assert_agrees("attention_inplace", shifted, *rest[:4], *(x.long() for x in rest[4:]), output, scale)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("broken", ["pages", "lengths", "starts"])
def test_nothing_out_of_range_is_touched(target, broken, dtype):
    """Each tensor lies between NaNs, which must be neither read nor overwritten."""
    *data, table, lengths, starts, output, scale = samples.attention_inplace(target, dtype)
    surroundings = [torch.full((3, *x.shape), torch.nan, dtype=dtype, device=target) for x in (*data, output)]
    *data, output = (memory[1].copy_(x.nan_to_num()) for memory, x in zip(surroundings, (*data, output), strict=True))
    if broken == "pages":
        table[0, 4], table[1, :2], table[3, 9], table[4, 0] = len(data[3]), -1, 2**31 - 1, -(2**31)
    elif broken == "lengths":
        lengths[0], lengths[1], lengths[3], lengths[4] = 2**31 - 1, 3, 85, -(2**31)
    else:
        starts[0], starts[2], starts[4], starts[5] = -7, 0, len(output) + 5, 2**31 - 1
    ops.attention_inplace(*data, table, lengths, starts, output, scale)
    assert all(memory[1].isfinite().all() and memory[::2].isnan().all() for memory in surroundings)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (10, 0)])
def test_other_cards(capability):
    if torch.cuda.is_available():
        pytest.skip("the emulator is tested where there is no GPU")
    with devices.override(torch.device("cpu"), CudaDevice(EmulatedCard(capability, nvrtc=[capability]))):
        if capability == (8, 6):  # it has the least shared memory
            assert_agrees("mla_inplace", *samples.mla_inplace("cpu", torch.float16, ((20, 9),), widths=(512, 64)))
        else:
            assert_agrees("attention_inplace", *samples.attention_inplace("cpu", torch.bfloat16, samples.DECODE))


@torch.no_grad()
def test_mla_agrees_with_deepseek(device):
    heads, width, rotary, plain, length = 4, 48, 16, 24, 21
    rope = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 64}
    config = transformers.DeepseekV2Config(
        hidden_size=64,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=None,
        kv_lora_rank=width,
        qk_rope_head_dim=rotary,
        qk_nope_head_dim=plain,
        v_head_dim=plain,
        rope_parameters=rope,
        max_position_embeddings=256,
        attn_implementation="sdpa",
    )
    layer = deepseek.DeepseekV2Attention(config, 0).to(device).eval()
    x, positions = torch.randn(length, 64, device=device), torch.arange(length, device=device)
    turns = deepseek.DeepseekV2RotaryEmbedding(config).to(device)(x[None], positions[None])
    expected = layer(x[None], attention_mask=None, position_embeddings=turns)[0][0]

    q_plain, q_rope = layer.q_proj(x).unflatten(1, (heads, -1)).split([plain, rotary], -1)
    latent, k_rope = layer.kv_a_proj_with_mqa(x).split([width, rotary], -1)
    q_rope, angles = q_rope.contiguous(), torch.cat([turns[0].real, turns[0].imag], 1)
    ops.apply_rope_with_cos_sin_cache_inplace(positions, q_rope.flatten(1), k_rope, rotary, angles, False)
    to_keys, to_values = layer.kv_b_proj.weight.unflatten(0, (heads, -1)).chunk(2, 1)
    q_nope, latent = torch.einsum("thd,hdc->thc", q_plain, to_keys), layer.kv_a_layernorm(latent)
    output, cache = torch.empty_like(q_nope), torch.empty(3, 8, width + rotary, device=device)
    for step in slice(0, length - 1), slice(length - 1, length):
        batch = (torch.tensor(x, device=device) for x in ([[2, 0, 1]], [step.stop], [0, step.stop - step.start]))
        ops.mla_inplace(
            q_nope[step], q_rope[step], latent[step], k_rope[step], cache, *batch, output[step], layer.scaling
        )
    torch.testing.assert_close(layer.o_proj(torch.einsum("thc,hdc->thd", output, to_values).flatten(1)), expected)
