"""Each CUDA scheduler, on the GPU if there is one and else under emulation."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.devices.cuda.loops import folding
from tests.support import assert_matches_eager, compiled_trace

BF16 = {"rtol": 2e-2, "atol": 2e-2}
SUMS = {"rtol": 1e-4, "atol": 1e-3}


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def add_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    return total, weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("shape", [(7,), (64, 128), (67, 131), (3000, 3)])
def test_pointwise_with_a_bias(gpu, shape, dtype):
    x, bias = ((torch.randn(sizes, device=gpu) * 9).to(dtype) for sizes in (shape, shape[-1:]))
    assert_matches_eager(lambda x, b: (x + b) * x - b, x, bias, schedulers=["pointwise"], exact=True)


def test_pointwise_on_misaligned_inputs(gpu):
    pool = torch.randn(9000, device=gpu)
    assert_matches_eager(lambda x: x * 3, pool[1:8193], kernels=1, exact=True)
    assert_matches_eager(lambda x: x[3:8003] - x[:8000], pool, kernels=1, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("start", "width"), [(0, 128), (0, 134), (1, 128), (2, 12)])
def test_even_and_odd_elements_share_their_accesses(gpu, dtype, start, width):
    def swap(x):
        even, odd = x[:, start : start + width : 2], x[:, start + 1 : start + width : 2]
        first, second = even * odd, even - odd
        even.copy_(first), odd.copy_(second)

    x = torch.randn(150, 136, device=gpu).to(dtype)
    assert_matches_eager(swap, x, exact=True)
    if start == 0:
        assert any("store_pairs" in source.text for source in compiled_trace(swap, x)[0].sources())


@pytest.mark.parametrize("width", [64, 20])
def test_rotation_is_one_kernel(gpu, width):
    x = torch.randn(2, 33, 8, width, device=gpu).bfloat16().transpose(1, 2)
    cos, sin = torch.randn(2, 33, width, device=gpu).bfloat16()
    assert_matches_eager(rotate, x, cos, sin, kernels=1, exact=True)


def test_gather_and_scatter(gpu):
    def fn(table, ids, totals):
        rows = F.embedding(ids, table) * 2
        totals.index_add_(0, ids, rows)
        return rows, table.gather(1, ids[:50, None].expand(50, 3))

    table, ids = torch.randn(50, 64, device=gpu), torch.randint(50, (100,), device=gpu)
    assert_matches_eager(fn, table, ids, torch.zeros(50, 64, device=gpu), **SUMS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 128, 192), (3, 70, 33), (1, 24, 8264)])
def test_transpose(gpu, shape, dtype):
    x = torch.randn(shape, device=gpu).to(dtype)
    y = torch.randn_like(x.mT.contiguous())
    assert_matches_eager(lambda x, y: y + x.mT, x, y, schedulers=["transpose"], exact=True)


@pytest.mark.parametrize("shape", [(37, 3), (37, 40), (19, 67), (9, 768), (5, 4096), (3, 20011), (1, 70000)])
def test_softmax_rows_of_every_length(gpu, shape):
    assert_matches_eager(lambda x: x.softmax(-1), torch.randn(shape, device=gpu) * 4, schedulers=["row"])


def test_row_too_long_to_hold(gpu):
    x = torch.randn(2, 200_003, device=gpu)
    assert_matches_eager(lambda x: x.log_softmax(-1), x, schedulers=["row"], **SUMS)


def test_residual_norm_is_one_kernel(gpu):
    x, residual = torch.randn(2, 20, 1024, device=gpu).bfloat16()
    assert_matches_eager(add_norm, x, residual, x[0].clone(), schedulers=["row"], **BF16)


@pytest.mark.parametrize("side", [8, 7])
def test_group_norm_is_one_kernel(gpu, side):
    x, weight = torch.randn(2, 12, side, side, device=gpu), torch.randn(12, device=gpu)
    assert_matches_eager(lambda x, w: F.silu(F.group_norm(x, 4, w, w)), x, weight, schedulers=["row"])


def test_arg_reductions(gpu):
    x = torch.randint(5, (6, 1500), device=gpu).float()
    x[2, 777] = torch.nan
    assert_matches_eager(lambda x: x.max(1)[:], x, kernels=1, exact=True)


@pytest.mark.parametrize("shape", [(9, 512), (100, 36), (100, 7), (40, 2048)])
def test_columns(gpu, shape):
    x = torch.randn(shape, device=gpu)
    assert_matches_eager(lambda x: (x.softmax(0), x.sum(0)), x, schedulers=["reduction"], **SUMS)


def test_few_long_reductions_are_split(gpu):
    assert_matches_eager(lambda x: x.sum(0), torch.randn(5003, 64, device=gpu), schedulers=["reduction"] * 2, **SUMS)
    assert_matches_eager(lambda x: x.amax(), torch.randn(300_007, device=gpu), schedulers=["row"] * 2, exact=True)


def test_small_independent_kernels_share_a_launch(gpu):
    def fn(xs, y):
        return [x * 2 for x in xs], y.sum(1)

    xs = [torch.randn(size, device=gpu) for size in (5, 700, 300)]
    assert_matches_eager(fn, xs, torch.randn(4, 50, device=gpu), kernels=1)


def test_an_index_out_of_range_traps(emulated_device):
    from fusewright import devices
    from tests.support import compiled_trace

    table, ids = torch.randn(5, 8), torch.tensor([1, 2])
    with devices.override(torch.device("cpu"), emulated_device):
        _, run = compiled_trace(lambda table, ids: table[ids] + 1, table, ids)
    ids[1] = 5
    with pytest.raises(RuntimeError, match="out of range"):
        run()


@pytest.mark.parametrize("length", [49, 77, 126])
def test_many_short_rows_of_awkward_lengths(gpu, length, monkeypatch):
    monkeypatch.setattr(folding, "MIN_SHORT_ROWS", 40)
    x = torch.randn(41, length, device=gpu).bfloat16()
    assert_matches_eager(lambda x: x.softmax(-1), x, schedulers=["row"], atol=1e-3, rtol=1e-2)
    assert "RowTeam<256, 16, 1>" in fusewright.explain(lambda x: x.softmax(-1), x).kernels[0].source
