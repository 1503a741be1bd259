"""Faults that random programs found, cut down by hand."""

import pytest
import torch

from tests.fuzz.checking_device import CheckingDevice
from tests.support import assert_matches_eager


def test_a_result_whose_elements_overlap_is_left_to_eager():
    def patch_windows(x, patch):
        return x.unfold(0, 2, 1).slice_scatter(patch, 1, 1, None, 2) + 1

    assert_matches_eager(patch_windows, torch.randn(4), torch.randn(3, 1), fallbacks=1)


def test_a_split_reduction_leaves_no_axis_of_one_element():
    with CheckingDevice(parts=3).installed():
        assert_matches_eager(lambda x: x.sum(), torch.randn(3, 9)[:, :8], kernels=2)


def test_an_empty_view_of_a_computed_tensor_is_written(target):
    def patch_nothing(x):
        nothing = x.sum([1, 2], True).diagonal(-1, 2, 1)
        return x[0, 0, :1].slice_scatter(nothing.reshape(0), 0, 1, None, 2)

    assert_matches_eager(patch_nothing, torch.randn(3, 3, 3, device=target))


@pytest.mark.parametrize("dim", [0, 1])
def test_threads_past_the_last_row_check_no_index(gpu, dim):
    def less_the_largest(x):
        return x - x.gather(dim, x.argmax(dim, True))

    assert_matches_eager(less_the_largest, torch.randn(7, 6, device=gpu), kernels=1, exact=True)


def test_a_gradient_that_has_no_memory(fresh_dynamo):
    x = torch.randn(100, requires_grad=True)
    torch.compile(lambda x: x.sin(), backend="fusewright")(x).sgn().sum().backward()
    assert torch.equal(x.grad, torch.zeros(100))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.float64], ids=str)
def test_transposes_of_the_narrowest_and_widest_elements(target, dtype):
    x = torch.randint(-1, 2, (80, 144), device=target).to(dtype)
    assert_matches_eager(lambda x: x.t().contiguous(), x, schedulers=["transpose"], exact=True)
