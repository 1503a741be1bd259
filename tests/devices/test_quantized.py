"""Products with quantized weights get templates of their own, however the unpacking is spelled."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusewright import devices
from fusewright.devices.cuda.device import CudaDevice
from tests.devices import quantized
from tests.emulation import EmulatedCard
from tests.support import assert_matches_eager, compiled_trace, schedulers_of

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CLOSE = {BF16: {"rtol": 2e-2, "atol": 2e-2}, F16: {"rtol": 3e-3, "atol": 3e-3}, F32: {"rtol": 2e-5, "atol": 2e-5}}
slow = partial(pytest.param, marks=pytest.mark.slow)

# With the columns and the depth, which leave tiles and steps partly empty.
FORMS = {
    "int4": (quantized.int4, 72, 2176),
    "zeros": (quantized.int4_with_zeros, 40, 576),
    "small zeros": (partial(quantized.int4_with_zeros, group=128, mask=15), 200, 384),
    "signed nibbles": (quantized.signed_nibbles, 24, 160),
    "table": (quantized.table, 24, 320),
    "fp4": (quantized.fp4, 24, 320),
    "int8": (quantized.int8, 40, 608),
    "int8 in words": (quantized.int8_in_words, 24, 96),
    "fp8": (partial(quantized.block_fp8, block=64), 128, 192),
    "groups of 96": (partial(quantized.int4, group=96), 24, 288),
    "shifts in memory": (quantized.shifts_in_memory, 24, 256),
    "other shifts": (partial(quantized.shifts_in_memory, order=(0, 4, 1, 5, 2, 2, 3, 9)), 24, 256),
}


def check(form, device, dtype, rows, scheduler, wider=1):
    make, n, k = FORMS[form]
    unpack, tensors = make(device, dtype, n := n * wider, k)
    x, bias = torch.randn(rows, k, device=device).to(dtype), torch.randn(n, device=device).to(dtype)

    def fn(x, bias, *tensors):
        return F.linear(x, unpack(*tensors), bias).relu()

    assert_matches_eager(fn, x, bias, *tensors, schedulers=[scheduler], **CLOSE[dtype])


@pytest.mark.parametrize(
    ("form", "dtype", "rows"),
    [*((form, F32, 1) for form in FORMS), *map(slow, FORMS, [F32, BF16] * 6, (7, 2, 6, 3, 4, 9, 20, 2, 5, 3, 2))],
)
def test_on_the_cpu(form, dtype, rows):
    check(form, "cpu", dtype, rows, "quantized_product")


@pytest.mark.parametrize(
    ("form", "dtype"),
    [*((form, BF16) for form in FORMS), *(slow(form, F16) for form in ("zeros", "table", "int8", "fp8"))],
)
def test_one_row_on_cuda(gpu, form, dtype):
    check(form, gpu, dtype, 1, "quantized_matvec")


@pytest.mark.parametrize(
    ("form", "rows"),
    [
        ("int4", 13),
        ("fp8", 3),
        *map(slow, FORMS, (60, 20, 6, 2, 9, 40, 5, 17, 8, 3, 4)),
    ],
)
def test_few_rows_on_cuda(gpu, form, rows):
    check(form, gpu, BF16, rows, "quantized_skinny", wider=1 + rows // FORMS[form][1])


@pytest.mark.parametrize("form", ["zeros", *map(slow, ("int4", "signed nibbles", "table", "fp8"))])
def test_many_rows_on_hopper(gpu, form):
    if gpu == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    check(form, gpu, BF16, 130, "quantized_tiled", wider=1 + 130 // FORMS[form][1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no card")
def test_every_float8_on_a_card_that_cannot_convert_them():
    codes = torch.zeros(256, 32, dtype=torch.uint8)
    codes[:, 5] = torch.arange(256)
    with devices.override(codes.device, CudaDevice(EmulatedCard((8, 0), nvrtc=[(8, 0)]))):
        assert_matches_eager(
            lambda x, codes: F.linear(x, codes.view(torch.float8_e4m3fn).to(BF16)),
            torch.ones(1, 32, dtype=BF16),
            codes,
            schedulers=["quantized_matvec"],
            exact=True,
        )


@pytest.mark.parametrize("rows", [1, slow(4)])
def test_norms_gates_residuals_and_siblings_fuse(gpu, rows):
    (unpack, gate), (_, up), (_, down), (_, side) = (quantized.int4(gpu, BF16, n, 256) for n in (256, 256, 256, 32))

    def fn(x, gain, gate, up, down, side):
        normed = F.rms_norm(x, [256], gain)
        hidden = F.silu(F.linear(normed, unpack(*gate))) * F.linear(normed, unpack(*up))
        return x + F.linear(hidden, unpack(*down)), F.linear(hidden, unpack(*side))

    x, gain = torch.randn(rows, 256, device=gpu).to(BF16), torch.rand(256, device=gpu).to(BF16)
    schedulers = ["quantized_matvec"] * 2 if rows == 1 else ["row", "quantized_skinny", "quantized_skinny"]
    assert_matches_eager(fn, x, gain, gate, up, down, side, schedulers=schedulers, **CLOSE[BF16])


def test_chosen_experts_stay_packed(gpu):
    unpack, tensors = quantized.int4(gpu, BF16, 9 * 24, 128)

    def fn(x, chosen, *tensors):
        return torch.bmm(unpack(*(own.view(9, 24, -1)[chosen] for own in tensors)), x[:, :, None])

    x, chosen = torch.randn(2, 128, device=gpu).to(BF16), torch.tensor([4, 1], device=gpu)
    assert_matches_eager(fn, x, chosen, *tensors, schedulers=["quantized_matvec"], **CLOSE[BF16])


def _halves(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


# These look like the forms above, and a template that took them would be wrong.
LOOKALIKES = {
    "a difference that wraps": lambda codes: (_halves(codes) - 8).float(),
    "fewer bits": lambda codes: (_halves(codes) & 7).float(),
    "the same half twice": lambda codes: torch.stack([codes & 15, codes & 15], -1).flatten(-2).float(),
    "halves with their own offsets": lambda codes: torch.stack([codes & 15, (codes >> 4) + 1], -1).flatten(-2).float(),
    "a coarser rounding": lambda codes: (_halves(codes).bfloat16() * 0.37).float(),
    "an offset after the scale": lambda codes: _halves(codes).float() * 0.5 + 3,
    "a scale for each element": lambda codes: _halves(codes).float() * torch.arange(64.0),
    "codes along the columns": lambda codes: _halves(codes.view(64, 16)).float().T,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_other_unpackings_are_computed_as_they_are_written(name):
    def fn(x, codes):
        return F.linear(x, LOOKALIKES[name](codes))

    args = torch.randn(1, 64), torch.randint(256, (32, 32), dtype=torch.uint8)
    assert "quantized_product" not in schedulers_of(compiled_trace(fn, *args)[0])
    assert_matches_eager(fn, *args, fallbacks=None, rtol=1e-5, atol=1e-2)


def test_pytorchs_own_int8_product(target):
    codes, scales = quantized.int8(target, BF16, 32, 64)[1]
    args = torch.randn(1, 64, device=target).to(BF16), codes, scales.flatten()
    (scheduler,) = schedulers_of(compiled_trace(torch._weight_int8pack_mm, *args)[0])
    assert scheduler.startswith("quantized")
    assert_matches_eager(torch._weight_int8pack_mm, *args, **CLOSE[BF16])
