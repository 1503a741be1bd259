"""Scans, and scatters that fold, on each code generator."""

import pytest
import torch

from tests.support import assert_matches_eager


def whole_numbers(*shape, device, dtype=torch.float32):
    return torch.randint(-9, 10, shape, device=device).to(dtype)


@pytest.mark.parametrize(
    ("shape", "dim"), [((300, 5), 1), ((70, 33), 1), ((5, 1000), 1), ((2, 4099), 1), ((40, 1100), 0), ((3, 9, 7), 1)]
)
def test_a_scan_takes_in_what_comes_before_and_after(target, shape, dim):
    x = whole_numbers(*shape, device=target)
    assert_matches_eager(lambda x: (x * 2).cumsum(dim) - x, x, schedulers=["scan"], exact=True)


@pytest.mark.parametrize(("shape", "dim"), [((50_004,), 0), ((3, 9001), 1), ((1001, 37), 0)])
def test_few_long_rows_are_cut_into_pieces(gpu, shape, dim):
    x = whole_numbers(*shape, device=gpu, dtype=torch.int32)
    assert_matches_eager(lambda x: x.cumsum(dim), x, schedulers=["scan"] * 2, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_cpu_gives_eagers_bits(dtype):
    x = (torch.randn(9, 3001) * 0.1 + 1).to(dtype)
    assert_matches_eager(lambda x: (x.cumsum(1), x.cumprod(0)), x, kernels=2, exact=True)


def test_running_extremes_and_their_positions(target):
    x = whole_numbers(4, 700, device=target)
    x[1, 300] = x[1, 600] = torch.nan
    assert_matches_eager(lambda x: (*x.cummax(1), *x.cummin(0)), x, exact=True)


def test_a_value_for_each_row_is_stored_beside_a_scan(target):
    def fn(x, scales):
        doubled = scales * 2
        return doubled, (x * doubled).cumsum(0)

    x, scales = whole_numbers(5, 19, device=target), whole_numbers(19, device=target)
    assert_matches_eager(fn, x, scales, schedulers=["scan"], exact=True)


def test_a_scan_over_merged_dimensions_keeps_their_order(target):
    x = whole_numbers(6, 10, device=target)
    assert_matches_eager(lambda x: x.t().flatten().cumsum(0).view(10, 6).t() + x, x, exact=True)


@pytest.mark.parametrize(
    ("reduce", "include_self", "dtype"),
    [
        ("amax", False, torch.float32),
        ("amin", True, torch.int64),
        ("prod", True, torch.int32),
        ("mean", False, torch.float64),
    ],
)
def test_scatters_that_fold(target, reduce, include_self, dtype):
    x, source = (whole_numbers(rows, 12, device=target, dtype=dtype) for rows in (9, 20))
    index = torch.randint(8, source.shape, device=target)
    assert_matches_eager(
        lambda x, index, source: x.scatter_reduce_(0, index, source, reduce, include_self=include_self),
        x,
        index,
        source,
    )
