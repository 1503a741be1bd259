"""The memory-bound product templates, on the GPU if there is one and else under emulation."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright import devices
from fusewright.devices.cuda.device import CudaDevice
from tests.emulation import EmulatedCard
from tests.support import assert_matches_eager, compiled_trace, schedulers_of

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
CLOSE = {"rtol": 2e-2, "atol": 2e-2}


def activations(device, *shape, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def weights(device, *shape, dtype=BF16, transposed=False):
    """[..., N, K], scaled so that the product's elements are about 1."""
    weight = (torch.randn(shape, device=device) / shape[-1] ** 0.5).to(dtype)
    return weight.mT.contiguous().mT if transposed else weight


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("n", "k", "dtype"), [(72, 2304, BF16), (37, 131, F16), (20, 9000, F32)])
def test_matrix_vector_after_a_layer_norm(gpu, n, k, dtype, transposed):
    def fn(x, gain, weight, bias):
        return F.gelu(F.linear(F.layer_norm(x, (k,), gain), weight, bias))

    x, gain, bias = (activations(gpu, *shape, dtype=dtype) for shape in ((1, k), (k,), (n,)))
    weight = weights(gpu, n, k, dtype=dtype, transposed=transposed)
    assert_matches_eager(fn, x, gain, weight, bias, schedulers=["matvec"], **CLOSE)


def test_matrix_on_the_left(gpu):
    assert_matches_eager(torch.mv, weights(gpu, 50, 256), activations(gpu, 256), schedulers=["matvec"], **CLOSE)


def test_gated_block_is_two_kernels(gpu):
    def fn(x, gain, gate_up, down):
        gate, up = F.linear(rms_norm(x, gain), gate_up).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, down)

    args = activations(gpu, 1, 128), activations(gpu, 128), weights(gpu, 2 * 96, 128), weights(gpu, 128, 96)
    assert_matches_eager(fn, *args, schedulers=["matvec"] * 2, **CLOSE)


def test_sibling_products_share_a_launch(gpu):
    def fn(x, gain, wq, wk, wv, cache, position):
        x = rms_norm(x, gain)
        q, k, v = (F.linear(x, weight) for weight in (wq, wk, wv))
        cache.index_copy_(1, position, v.view(2, 1, 16))
        return q, k

    matrices = [weights(gpu, n, 128) for n in (64, 32, 32)]
    cache, position = activations(gpu, 2, 5, 16), torch.tensor([3], device=gpu)
    args = activations(gpu, 1, 128), activations(gpu, 128), *matrices, cache, position
    assert_matches_eager(fn, *args, schedulers=["matvec"], **CLOSE)


def test_gathered_experts_are_not_copied(gpu):
    def fn(x, experts, chosen):
        return torch.bmm(experts[chosen], x[:, :, None])

    args = activations(gpu, 2, 128), weights(gpu, 8, 24, 128), torch.tensor([4, 1], device=gpu)
    assert_matches_eager(fn, *args, schedulers=["matvec"], **CLOSE)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_weights_that_are_computed_from_bytes(gpu, dtype):
    def fn(x, weight, scale):
        return F.linear(x, weight.view(dtype).to(x.dtype) * scale + 0.01)

    weight, scale = (torch.randn(40, 256, device=gpu) * 20).to(dtype).view(torch.int8), activations(gpu, 40, 1) / 320
    assert_matches_eager(fn, activations(gpu, 1, 256), weight, scale, schedulers=["matvec"], **CLOSE)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (3, 72, 1160, BF16),
        (16, 104, 520, F16),
        (24, 200, 136, F16),
        (20, 400, 72, F16),
        (45, 67, 131, BF16),
        (9, 72, 264, F32),
    ],
)
def test_few_rows_with_an_epilogue(gpu, m, n, k, dtype, transposed):
    def fn(x, weight, bias, residual):
        hidden = F.linear(x, weight, bias)
        return hidden, residual + F.gelu(hidden)

    x, bias, residual = (activations(gpu, *shape, dtype=dtype) for shape in ((m, k), (n,), (m, n)))
    weight = weights(gpu, n, k, dtype=dtype, transposed=transposed)
    assert_matches_eager(fn, x, weight, bias, residual, schedulers=["skinny"], **CLOSE)


def test_few_columns_in_a_batch(gpu):
    assert_matches_eager(
        torch.bmm, weights(gpu, 3, 80, 64), activations(gpu, 3, 64, 16), schedulers=["skinny"], **CLOSE
    )


def test_a_large_batch_stays_with_the_library_unless_it_has_a_prologue(gpu):
    x, weight = activations(gpu, 16, 4, 512), torch.zeros(16, 512, 512, dtype=BF16, device=gpu)
    assert schedulers_of(compiled_trace(torch.bmm, x, weight)[0]) == []
    assert schedulers_of(compiled_trace(lambda x, w: x @ (w * 2), x, weight)[0]) == ["skinny"]


def test_few_rows_leave_their_norm_to_its_own_kernel(gpu):
    def fn(x, gain, gate, up):
        x = rms_norm(x, gain)
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    args = activations(gpu, 16, 1024), activations(gpu, 1024), weights(gpu, 40, 1024), weights(gpu, 40, 1024)
    assert_matches_eager(fn, *args, schedulers=["row", "skinny"], **CLOSE)


def test_few_rows_of_siblings_scatter_in_one_launch(gpu):
    def fn(x, wq, wv, cache, position):
        q, v = F.linear(x, wq), F.linear(x, wv)
        cache.index_copy_(2, position, v.view(4, 2, 1, 16))
        return q

    cache, position = activations(gpu, 4, 2, 5, 16), torch.tensor([3], device=gpu)
    args = activations(gpu, 4, 128), weights(gpu, 64, 128), weights(gpu, 32, 128), cache, position
    assert_matches_eager(fn, *args, schedulers=["skinny"], **CLOSE)


def test_few_rows_with_weights_that_are_computed(gpu):
    def fn(x, weight, scale):
        return F.linear(x, weight.to(x.dtype) * scale + 0.01)

    weight, scale = (torch.randn(40, 256, device=gpu) * 20).to(torch.int8), activations(gpu, 40, 1) / 320
    assert_matches_eager(fn, activations(gpu, 5, 256), weight, scale, schedulers=["skinny"], **CLOSE)


@pytest.mark.parametrize("depth", [16456, 16457])
def test_a_long_sum_is_split_over_two_launches(depth):
    def fn(a, b):
        return (a @ b).relu()

    on_card = torch.cuda.is_available()
    where = "cuda" if on_card else "cpu"
    a, b = activations(where, 20, depth), weights(where, 24, depth, transposed=True).T
    with nullcontext() if on_card else devices.override(a.device, CudaDevice(EmulatedCard(multiprocessors=20))):
        assert_matches_eager(fn, a, b, kernels=2, schedulers=["skinny"] * 2, **CLOSE)


@pytest.mark.parametrize(("m", "k"), [(1, 256), (5, 256), (24, 2064), (64, 400)])
def test_scaled_float8_product(gpu, m, k):
    if gpu == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("eager has no float8 products here")

    def fn(x, weight, x_scale, scale, bias):
        x, weight = x.view(torch.float8_e4m3fn), weight.view(torch.float8_e4m3fn)
        return torch._scaled_mm(x, weight.T, x_scale, scale, bias, out_dtype=BF16)

    x, weight = (torch.randn(rows, k, device=gpu).to(torch.float8_e4m3fn).view(torch.int8) for rows in (m, 48))
    scales = torch.rand(m, 1, device=gpu), torch.rand(1, 48, device=gpu) / 8
    schedulers = ["matvec" if m == 1 else "skinny"]
    assert_matches_eager(fn, x, weight, *scales, activations(gpu, 48), schedulers=schedulers, **CLOSE)


def test_symbolic_sizes_share_a_kernel(gpu, fresh_dynamo):
    def fn(x, weight):
        return F.linear(x, weight).relu()

    compiled, counts = torch.compile(fn, backend="fusewright", dynamic=True), []
    for m, n, k in [(5, 40, 64), (7, 56, 200)]:
        x, weight = activations(gpu, m, k), weights(gpu, n, k)
        torch.testing.assert_close(compiled(x, weight), fn(x, weight), **CLOSE)
        counts.append(fusewright.stats())
    assert counts[1].kernel_launches == counts[0].kernel_launches + 1
    assert counts[1].kernels_compiled == counts[0].kernels_compiled


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no card")
@pytest.mark.parametrize("capability", [(8, 0), (10, 0)])
@pytest.mark.parametrize(("m", "scheduler"), [(1, "matvec"), (4, "skinny")])
def test_other_architectures(capability, m, scheduler):
    x, weight = activations("cpu", m, 1024), weights("cpu", 24, 1024, transposed=True)
    with devices.override(x.device, CudaDevice(EmulatedCard(capability, nvrtc=[capability]))):
        assert_matches_eager(F.linear, x, weight, schedulers=[scheduler], **CLOSE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs kernels that overlap")
@pytest.mark.parametrize("m", [1, 16, 128])
def test_weights_that_the_previous_program_is_still_writing(m):
    x, weight, source = activations("cuda", m, 1024), weights("cuda", 1024, 1024), weights("cuda", 64, 1024, 1024)
    plain = {"cuda_graphs": False}
    _, rewrite = compiled_trace(lambda weight, source: weight.copy_(source.sum(0) / 8), weight, source, options=plain)
    _, multiply = compiled_trace(F.linear, x, weight, options=plain)
    rewrite(), multiply()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        weight.zero_()
        rewrite()
        got = multiply()
    for _ in range(20):
        graph.replay()
        torch.testing.assert_close(got, F.linear(x, weight), **CLOSE)
