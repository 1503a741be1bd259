"""The headers against PyTorch, on the emulator and on a GPU if there is one. Kernels are few, so each does much."""

import math

import pytest
import torch

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.render import C_TYPES, held_type
from fusewright.ir.primitives import COMPARISONS, DTYPES, ELEMENTWISE, FLOAT8S, compute_type
from tests.emulation import EmulatedCard
from tests.emulation.handwritten import run

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 1e-40, 1e-20, 100.0, 3e38, math.inf, -math.inf, math.nan]


@pytest.fixture(scope="module", params=["cpu", "cuda"], ids=["emulated", "gpu"])
def target(request):
    if request.param == "cpu":
        return EmulatedCard(nvrtc=not torch.cuda.is_available()), "cpu"
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Card(torch.cuda.current_device()), "cuda"


@pytest.fixture
def card(target):
    """New tensors are on this card."""
    torch.manual_seed(0)
    with torch.device(target[1]):
        yield target[0]


def assert_same(actual, expected, what=""):
    """Equal down to the sign of zero. Any NaN equals any other."""
    assert actual.dtype == expected.dtype
    if actual.dtype.is_floating_point:
        actual, expected = actual.double(), expected.double()
    same = (actual == expected) & (actual.signbit() == expected.signbit()) | actual.isnan() & expected.isnan()
    assert same.all(), f"{what}: at {(~same).nonzero()[:4].tolist()}, {actual[~same][:4]} != {expected[~same][:4]}"


def operands(dtype):
    """Three rows of 512. The first two begin with every pair of special values."""
    if dtype == torch.bool:
        return torch.rand(3, 512) < 0.5
    if dtype.is_floating_point:
        special, x = torch.tensor(SPECIAL, dtype=dtype), torch.randn(3, 512, dtype=dtype) * 2
    else:
        info = torch.iinfo(dtype)
        special = torch.tensor([info.min, info.max, -7, -2, -1, 0, 1, 2, 7, 8, 15, 16, 31, 32, 63, 64]).to(dtype)
        x = torch.randint(info.min, info.max, (3, 512), dtype=dtype)
    x[:2, :256] = torch.cartesian_prod(special, special).T
    return x


def divided(function, by_minus_one):
    def reference(a, b):
        minus_one = b.long() == -1
        return torch.where(minus_one, by_minus_one(a), function(a, torch.where(minus_one | (b == 0), 1, b)))

    return reference


REFERENCES = {
    "where": lambda a, b, c: torch.where(a < b, b, c),
    "quotient": divided(lambda a, b: torch.div(a, b, rounding_mode="trunc"), torch.neg),
    "rest": divided(torch.fmod, torch.zeros_like),
    "fma": lambda a, b, c: a * b + c,
    "normal_cdf": lambda a: (1 + torch.erf(a / math.sqrt(2))) / 2,
}
BIT_EXACT = {
    *COMPARISONS,
    "where",
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "abs",
    "copysign",
    "floor",
    "ceil",
    "trunc",
    "round",
}


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if compute_type(dtype) == dtype], ids=str)
def test_elementwise(card, dtype):
    names = [name for name, op in ELEMENTWISE.items() if dtype in op.dtypes and name != "cast"]
    x, out = operands(dtype), torch.zeros(len(names), 512, dtype=dtype)
    lines = ["const auto a = x[i], b = x[512 + i], c = x[1024 + i];"]
    for row, name in enumerate(names):
        arguments = "a < b, b, c" if name == "where" else ", ".join("abc"[: ELEMENTWISE[name].arity])
        result = "bool" if name in COMPARISONS else C_TYPES[dtype]
        lines.append(f"static_assert(fw::same<decltype(fw::{name}({arguments})), {result}>);")
        lines.append(f"out[{row} * 512 + i] = fw::{name}({arguments});")
    run(card, "\n".join(lines), (4, 128, 1, 0), x=x, out=out)

    x = x.cpu()
    for name, actual in zip(names, out.cpu(), strict=True):
        reference, given = REFERENCES.get(name) or getattr(torch, name), x[: ELEMENTWISE[name].arity]
        if name in BIT_EXACT or not dtype.is_floating_point:
            defined = x[1] != 0 if name in ("quotient", "rest") else slice(None)
            assert_same(actual[defined], reference(*given).to(dtype)[defined], name)
            continue
        # Strided, because PyTorch's vector code is less careful at the extremes.
        expected = reference(*given.double().repeat_interleave(2, 1)[:, ::2]).to(dtype)
        epsilon = torch.finfo(dtype).eps
        absolute = 8 * epsilon if name in ("normal_cdf", "lgamma", "fma") else torch.finfo(dtype).tiny
        torch.testing.assert_close(
            actual, expected, rtol=8 * epsilon, atol=absolute, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}"
        )


def test_approximations_and_rounding_of_products(card):
    x = torch.cat([torch.linspace(-9, 9, 2**17 - 16), torch.tensor(SPECIAL)])
    cdf, power, twice, once = torch.zeros(4, 2**17)
    body = """
    const float a = x[i];
    cdf[i] = fw::normal_cdf(a), power[i] = fw::fast_exp2(a);
    twice[i] = fw::add(fw::mul(a, a), -2.0f), once[i] = fw::fma(a, a, -fw::mul(a, a));
    """
    run(card, body, (512, 256, 1, 0), x=x, cdf=cdf, power=power, twice=twice, once=once)
    wide = x.double()
    torch.testing.assert_close(cdf.double(), REFERENCES["normal_cdf"](wide), rtol=0, atol=1.5e-7, equal_nan=True)
    assert cdf[-4:-1].tolist() == [1, 1, 0]
    torch.testing.assert_close(power, wide.exp2().float(), rtol=3e-7, atol=0, equal_nan=True)
    assert_same(twice, x * x - 2)
    assert_same(once[:-16], (wide * wide - x * x).float()[:-16])


def test_division_by_multiplication(card):
    divisors = [1, 2, 3, 7, 641, 1000, 2**16 + 1, 2**30, 2**30 + 1, 2**31 - 1]
    shifts = [(d - 1).bit_length() for d in divisors]
    magic = torch.tensor([2**32 * (2**s - d) // d + 1 for d, s in zip(divisors, shifts, strict=True)])
    n, out = torch.randint(2**31, (256,)), torch.zeros(len(divisors), 256, dtype=torch.int64)
    n[:12] = torch.tensor([0, 2**31 - 2, *divisors])
    body = "out[i] = fw::divide(n[t], magic[blockIdx.x], shift[blockIdx.x]);"
    run(card, body, (len(divisors), 256, 1, 0), n=n, magic=magic, shift=torch.tensor(shifts), out=out)
    assert_same(out, n // torch.tensor(divisors)[:, None])


def test_casts(card):
    held = [dtype for dtype in DTYPES if compute_type(dtype) == dtype]
    tensors, lines = {}, []
    for a, source in enumerate(held):
        x = operands(source)[0]
        # On the CPU a float out of an integer's range gives anything. On a GPU it must give what eager gives.
        tensors[f"x{a}"] = x.nan_to_num().clamp(-127, 127) if source.is_floating_point and x.is_cpu else x
        tensors[f"y{a}"] = torch.zeros(len(held), 512, dtype=source)
        lines += [f"y{b}[{a} * 512 + i] = fw::cast<{held_type(to)}>(x{a}[i]);" for b, to in enumerate(held)]
    run(card, "\n".join(lines), (4, 128, 1, 0), **tensors)
    for a, source in enumerate(held):
        for b, to in enumerate(held):
            assert_same(tensors[f"y{b}"][a], tensors[f"x{a}"].to(to), f"{source} to {to}")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FLOAT8S], ids=str)
def test_narrow_floats(card, dtype):
    every = torch.arange(2**16).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)
    # Each value, the tie above it and that tie's neighbours, and then any bits at all.
    ties = (every.float() + every.float().roll(-1)) / 2
    near = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    x = torch.stack([every.float(), *near, *torch.randint(2**32, (4, 2**16)).int().view(torch.float32)], 1)
    x[-4:, -1] = torch.tensor([464.0, 464.1, 65519.9, 65520.0])
    single, packed = torch.empty(2, 2**16, 8, dtype=dtype)
    rounded, unpacked = torch.zeros(2, 2**16, 8)
    wide = torch.zeros(2**16)
    body = f"""
    using T = {C_TYPES[dtype]};
    float held[8];
    fw::unpack(((const fw::Pack<float, 8>*)x)[i], held);
    for (int k = 0; k < 8; ++k) single[8 * i + k] = fw::narrow<T>(held[k]);
    for (int k = 0; k < 8; ++k) rounded[8 * i + k] = fw::rounded<T>(held[k]);
    ((fw::Pack<T, 8>*)packed)[i] = fw::pack<T>(held);
    fw::unpack(((const fw::Pack<T, 8>*)packed)[i], held);
    ((fw::Pack<float, 8>*)unpacked)[i] = fw::pack<float>(held);
    wide[i] = fw::widen(every[i]);
    """
    results = {"single": single, "packed": packed, "rounded": rounded, "unpacked": unpacked}
    run(card, body, (256, 256, 1, 0), x=x, every=every, wide=wide, **results)
    assert_same(wide, every.float())
    for name, result in results.items():
        assert_same(result.float(), x.to(dtype).float(), name)


def test_warp_operations_and_atomics(card):
    dtypes = (torch.float32, torch.float64, torch.int32, torch.int64)
    tensors, lines = {}, []
    for k, dtype in enumerate(dtypes):
        x = torch.randint(-1000, 1000, (4, 32)).to(dtype) * (2**33 + 1 if dtype.itemsize == 8 else 1)
        tensors |= {f"x{k}": x, f"y{k}": x.new_zeros(2, 4, 32), f"sum{k}": x.new_zeros(1)}
        lines.append(f"y{k}[i] = fw::shuffle_xor(x{k}[i], 5), y{k}[128 + i] = fw::shuffle(x{k}[i], t * 3 % 32);")
        lines.append(f"fw::atomic_add(sum{k}, x{k}[i]);")
    lines.append("votes[i] = fw::ballot(x0[i] > 0), found[i] = fw::shuffle_xor(fw::any(i == 70), 1);")
    votes, found = torch.zeros(4, 32, dtype=torch.int64), torch.zeros(4, 32, dtype=torch.bool)
    run(card, "\n".join(lines), (2, 64, 1, 0), votes=votes, found=found, **tensors)
    lane = torch.arange(32)
    for k, dtype in enumerate(dtypes):
        x = tensors[f"x{k}"]
        assert_same(tensors[f"y{k}"], torch.stack([x[:, lane ^ 5], x[:, lane * 3 % 32]]))
        assert tensors[f"sum{k}"] == x.sum(dtype=dtype)
    assert (votes == ((tensors["x0"] > 0).long() << lane).sum(1, keepdim=True)).all()
    assert found.sum(1).tolist() == [0, 0, 32, 0]


@pytest.mark.parametrize("size", [1, 2, 16])
def test_clusters(card, size):
    if size > 1 and card.capability[0] not in (9, 10):
        pytest.skip("needs clusters of 16")
    x = torch.randn(2, size, 64)
    near, far = torch.zeros(2, 2, size, 64)
    body = f"""
    __shared__ float inbox[64];
    float* dynamic = fw::dynamic_shared<float>() + 16384;
    fw::cluster_arrive_relaxed();
    fw::cluster_wait();
    fw::store_to_block(inbox + 63 - t, (fw::cluster_rank() + 1) % {size}, x[i]);
    fw::store_to_block(dynamic + t, (fw::cluster_rank() + 3) % {size}, x[i]);
    fw::cluster_sync();
    near[i] = inbox[t], far[i] = dynamic[t];
    """
    run(card, body, (2 * size, 64, size, 65536 + 256), x=x, near=near, far=far)
    assert_same(near, x.roll(1, 1).flip(2))
    assert_same(far, x.roll(3, 1))


def test_loads_and_copies(card):
    x = torch.randint(256, (64 * 32,), dtype=torch.uint8)
    streamed, copied = x.new_zeros(6, 64 * 32), x.new_ones(2, 64, 16)
    preamble = """
    template <int N> void stream(const fw::u8* from, fw::u8* to) {
      using P = fw::Pack<fw::u8, N>;
      ((P*)to)[threadIdx.x] = fw::load_streaming((const P*)from + threadIdx.x);
    }
    """
    body = f"""
    fw::prefetch_l2(x + t);
    fw::launch_dependents();
    fw::wait_for_previous_kernel();
    {" ".join(f"stream<{2**k}>(x, streamed + {k} * 2048);" for k in range(6))}
    using P = fw::Pack<fw::u8, 16>;
    __shared__ P tile[2][64];
    for (int k = 0; k < 2; ++k) {{
      fw::copy_async16(&tile[k][t], x + 1024 * k + 16 * t, t < 60);
      fw::copy_async_commit();
    }}
    fw::copy_async_wait<1>();
    ((P*)copied)[t] = tile[0][t];
    fw::copy_async_wait<0>();
    ((P*)copied)[64 + t] = tile[1][t];
    if (x[0] + t < 0) fw::trap_out_of_range();
    """
    run(card, body, (1, 64, 1, 0), preamble, x=x, streamed=streamed, copied=copied)
    for k in range(6):
        assert_same(streamed[k], x * (torch.arange(2048) < 64 * 2**k))
    assert_same(copied, x.view(2, 64, 16) * (torch.arange(64) < 60)[:, None])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_tensor_cores(card, dtype):
    a, b = torch.randint(-8, 8, (2, 16, 16)).to(dtype)
    out = torch.zeros(4, 16, 8)
    body = f"""
    using T = {C_TYPES[dtype]};
    __shared__ __align__(16) T left[16][16], right[16][16];
    for (int k = t; k < 256; k += 32) left[k / 16][k % 16] = a[k], right[k / 16][k % 16] = b[k];
    __syncwarp();
    fw::u32 rows[4], columns[4][2], four[4], one[1];
    fw::load_matrices<4, false>(rows, &left[t % 16][t / 16 * 8]);
    fw::load_matrices<2, true>(columns[0], &right[t % 16][0]);
    fw::load_matrices<2, false>(columns[1], &right[t % 8][t / 8 % 2 * 8]);
    fw::load_matrices<4, true>(four, &right[t % 16][t / 16 * 8]);
    columns[2][0] = four[2], columns[2][1] = four[3];
    for (int k = 0; k < 2; ++k) {{
      fw::load_matrices<1, false>(one, &right[8 + t % 8][8 * k]);
      columns[3][k] = one[0];
    }}
    for (int n = 0; n < 4; ++n) {{
      float c[4] = {{1, 1, 1, 1}};
      fw::mma<T>(c, rows, columns[n]);
      for (int k = 0; k < 4; ++k) out[128 * n + 8 * (t / 4 + k / 2 * 8) + t % 4 * 2 + k % 2] = c[k];
    }}
    """
    run(card, body, a=a, b=b, out=out)
    right = torch.stack([b[:, :8], b[:8].T, b[:, 8:], b[8:].T])
    assert_same(out.cpu(), a.cpu().float() @ right.cpu().float() + 1)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32], ids=str)
def test_tensor_cores_for_other_widths(card, dtype):
    if dtype.itemsize == 1 and isinstance(card, EmulatedCard):
        card = EmulatedCard(nvrtc=[(8, 9), (9, 0), (10, 0)])
    elif dtype.itemsize == 1 and card.capability < (8, 9):
        pytest.skip("needs sm_89")
    a, b = (torch.randint(-8, 8, (rows, 32 // dtype.itemsize)).float() for rows in (16, 8))
    out, kind = torch.zeros(16, 8), "e4m3" if dtype.itemsize == 1 else "tf32"
    body = f"""
    const int at = t / 4 * 8 + t % 4;
    const fw::u32 *left = (const fw::u32*)a + at, *right = (const fw::u32*)b + at;
    float c[4] = {{1, 1, 1, 1}};
    fw::mma<fw::{kind}>(c, {{left[0], left[64], left[4], left[68]}}, {{right[0], right[4]}});
    for (int k = 0; k < 4; ++k) out[8 * (t / 4 + k / 2 * 8) + t % 4 * 2 + k % 2] = c[k];
    """
    run(card, body, a=a.to(dtype), b=b.to(dtype), out=out)
    assert_same(out.cpu(), a.cpu() @ b.cpu().T + 1)
