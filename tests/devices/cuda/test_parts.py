"""What the launch of one or more parts asks of the card."""

import pytest
import torch
import torch.nn.functional as F

from fusewright import devices
from fusewright.devices.cuda.device import CudaDevice
from tests.emulation import EmulatedCard
from tests.support import assert_matches_eager, compiled_trace

CPU = torch.device("cpu")


def launches_of(fn, *args, **card):
    with devices.override(CPU, CudaDevice(EmulatedCard(**card))):
        return launches(compiled_trace(fn, *args)[0])


def launches(compiled):
    runs = [run for runner in compiled.latest.runners for run in runner.schedules((), frozenset())]
    return [launch for run in runs for schedule in run for launch in schedule.launches]


BRIEF = {
    "matvec": (F.linear, [(1, 256), (64, 256)]),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 1, 64), (1, 2, 40, 64), (1, 2, 40, 64)]),
    "packed pointwise": (lambda x, y: (x + 1, y * 2), [(9,), (7,)]),
    "packed rows": (lambda x, y: (x.softmax(-1), y.softmax(-1)), [(2, 64), (3, 32)]),
}
LONG = {
    "pointwise": (lambda x: x + 1, [(9,)]),
    "row": (lambda x: x.softmax(-1), [(2, 64)]),
    "skinny": (F.linear, [(8, 256), (64, 256)]),
    "tiled attention": (F.scaled_dot_product_attention, [(1, 8, 512, 64)] * 3),
}


@pytest.mark.parametrize("kind", BRIEF | LONG)
def test_brief_kernels_share_a_carve_out_on_hopper(kind):
    fn, shapes = (BRIEF | LONG)[kind]
    args = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    assert {launch.geometry.carve_out for launch in launches_of(fn, *args)} == {40 if kind in BRIEF else None}
    assert {launch.geometry.carve_out for launch in launches_of(fn, *args, capability=(8, 0))} == {None}


def test_clusters_are_no_larger_than_the_card_allows():
    row = torch.randn(64, 130_000)
    for largest in 16, 8, 2:
        (launch,) = launches_of(lambda x: x.softmax(-1), row, largest_cluster=largest)
        assert launch.geometry.cluster <= largest and (largest < 16 or launch.geometry.cluster == 16)


def permuted_copies(*tensors):
    return [x.t().contiguous() * k for k, x in enumerate(tensors, 2)]


def column_sums(*tensors):
    return [(x + k).sum(0) for k, x in enumerate(tensors, 1)]


@pytest.mark.parametrize(
    ("fn", "dtype", "count"), [(permuted_copies, torch.float32, 6), (column_sums, torch.int8, 4)], ids=["tiles", "sums"]
)
def test_static_shared_memory_of_a_packed_launch_stays_within_48_kb(fn, dtype, count):
    tensors = [(torch.randn(20 + 4 * k, 2048 + 64 * k) * 9).to(dtype) for k in range(count)]
    with devices.override(CPU, CudaDevice(EmulatedCard((8, 6), nvrtc=[(8, 6)]))):
        assert 1 < len(launches(compiled_trace(fn, *tensors)[0])) <= count
        assert_matches_eager(fn, *tensors)


def test_a_tiny_kernel_rides_in_the_launch_of_a_product_that_does_not_need_it(gpu):
    def fn(shares, x, weight):
        return shares.softmax(-1), F.linear(x, weight)

    args = torch.randn(1, 8, device=gpu), torch.randn(1, 2048, device=gpu).bfloat16()
    args += ((torch.randn(64, 2048, device=gpu) / 45).bfloat16(),)
    assert_matches_eager(fn, *args, kernels=1, atol=2e-2, rtol=2e-2)


def test_the_same_work_on_a_large_and_a_small_tensor_shares_a_launch(gpu):
    args = torch.randn(1100, 256, device=gpu), torch.randn(300, 256, device=gpu)
    assert_matches_eager(lambda q, k: (q.sin() * 2, k.sin() * 2), *args, kernels=1)
