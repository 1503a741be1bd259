from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright import devices
from fusewright.devices.cuda.device import CudaDevice
from tests.emulation import EmulatedCard
from tests.support import compiled_trace, schedulers_of

bf16, f16, f32 = torch.bfloat16, torch.float16, torch.float32
TOLERANCES = {bf16: 2e-2, f16: 2e-3, f32: 1e-5}


def attend(q, k, v, mask=None, causal=False):
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)


def operands(device, dtype, batch, heads, group, queries, keys, size):
    q = torch.randn(batch, queries, heads * group, size, dtype=dtype, device=device).transpose(1, 2)
    return q, *torch.randn(2, batch, heads, keys, size, dtype=dtype, device=device).unbind()


def generated(*args):
    compiled, run = compiled_trace(attend, *args)
    assert schedulers_of(compiled) in (["attention"], ["row", "attention"])  # the mask for cuDNN is rebuilt
    return run()


def reference(*args):
    return attend(*(x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args))


def check(q, k, v, *rest):
    tolerance, (k, v) = TOLERANCES[q.dtype], (k.clone(), v.clone())
    torch.testing.assert_close(generated(q, k, v, *rest).double(), reference(q, k, v, *rest), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (bf16, (1, 1, 2, 1, 500, 128)),
        (bf16, (3, 4, 4, 1, 300, 64)),
        (f16, (1, 2, 1, 1, 77, 96)),
        (bf16, (1, 1, 4, 3, 130, 256)),
        (f16, (2, 1, 7, 3, 9, 40)),
        (f32, (1, 2, 3, 1, 150, 72)),
        (f32, (2, 3, 1, 11, 100, 16)),
    ],
    ids=str,
)
def test_masked(gpu, dtype, sizes):
    batch, _, _, queries, keys, _ = sizes
    mask = torch.rand(batch, 1, queries, keys, device=gpu) < 0.6
    mask[..., 1] = True
    check(*operands(gpu, dtype, *sizes), mask)


@pytest.mark.parametrize("masked", [False, True])
def test_a_long_cache_is_split_over_two_launches(monkeypatch, masked):
    monkeypatch.setattr(f"fusewright.devices.cuda.attention.spread.MIN_{'MASKED_' * masked}SPLIT_BYTES", 0)
    where = "cuda" if torch.cuda.is_available() else "cpu"
    args = [x.clone() for x in operands(where, bf16, 2, 1, 3, 1, 1100, 32)]
    args += [torch.arange(1100, device=where).view(1, 1, 1, -1) < 200] * masked
    with nullcontext() if where == "cuda" else devices.override(args[0].device, CudaDevice(EmulatedCard((9, 0), 7))):
        compiled, run = compiled_trace(attend, *args)
        assert schedulers_of(compiled)[-2:] == ["attention"] * 2
        torch.testing.assert_close(run().double(), reference(*args), atol=TOLERANCES[bf16], rtol=0)


def test_additive_mask_for_each_head(gpu):
    bias = torch.randn(1, 4, 2, 48, dtype=bf16, device=gpu)
    bias[..., 5:25], bias[..., 40] = -torch.inf, torch.finfo(bf16).min
    check(*operands(gpu, bf16, 1, 2, 2, 2, 48, 64), bias)


@pytest.mark.parametrize("causal", [False, True])
def test_a_short_sequence_against_itself(gpu, causal):
    check(*operands(gpu, f16, 1, 2, 1, 37, 37, 64), None, causal)


@pytest.mark.parametrize("dtype", [bf16, f32])
def test_masked_keys_may_hold_anything_and_a_masked_query_is_as_in_eager(gpu, dtype):
    q, k, v = (x.clone() for x in operands(gpu, dtype, 2, 1, 2, 1, 200, 64))
    mask = torch.zeros(2, 1, 1, 200, dtype=torch.bool, device=gpu)
    mask[0, ..., 3:70] = True
    want = attend(q, k, v, mask)
    for x in (k, v):
        x[0].masked_fill_(~mask[0].mT, torch.nan)
    torch.testing.assert_close(generated(q, k, v, mask), want, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="eager's kernels need aligned operands")
def test_misaligned_operands(gpu):
    q, k, v = (torch.randn(1, 2, length, 35, dtype=bf16)[..., 1:33] for length in (1, 40, 40))
    torch.testing.assert_close(generated(q, k, v).double(), reference(q, k, v), atol=TOLERANCES[bf16], rtol=0)


@pytest.mark.parametrize("capability", [(8, 0), (10, 0)])
def test_other_cards(capability):
    with devices.override(torch.device("cpu"), CudaDevice(EmulatedCard(capability, nvrtc=[capability]))):
        check(*operands("cpu", bf16, 1, 1, 2, 1, 300, 64), torch.rand(1, 1, 1, 300) < 0.5)


def test_a_growing_cache(gpu, fresh_dynamo):
    compiled = torch.compile(attend, backend="fusewright")
    before = fusewright.stats().fallback_calls
    for keys in (20, 21, 30, 300):
        args = [x.clone() for x in operands(gpu, bf16, 1, 2, 2, 1, keys, 64)]
        torch.testing.assert_close(compiled(*args).double(), reference(*args), atol=TOLERANCES[bf16], rtol=0)
    assert fusewright.stats().fallback_calls == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("causal", [False, True])
def test_long_queries_of_changing_length_never_wait_for_cudnn(causal, fresh_dynamo):
    def fn(x):
        q, k, v = (x * 0.5).unflatten(-1, (8, 64)).transpose(1, 2).split([4, 2, 2], 1)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    compiled = torch.compile(fn, backend="fusewright")
    for length in (300, 333, 41):
        x = torch.randn(3, length, 512, device="cuda", dtype=torch.bfloat16)
        torch._dynamo.mark_dynamic(x, 1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            got = compiled(x)
        assert length == 300 or not any("cudnn" in event.name for event in profile.events())
        torch.testing.assert_close(got, fn(x), rtol=2e-2, atol=2e-2)
