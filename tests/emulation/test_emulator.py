"""The emulator catches the mistakes that it is there to catch."""

import pytest
import torch

from fusewright.devices.bound import BoundLaunch
from fusewright.fusion.geometry import Grid
from tests.emulation import EmulatedCard, run_sanitized
from tests.emulation.handwritten import kernel_source, load, run


@pytest.fixture
def card():
    return EmulatedCard()


@pytest.mark.parametrize("barrier", ["__syncthreads();", "__syncwarp();", ""])
@pytest.mark.parametrize("neighbour", ["max(t - 32, 0)", "min(t + 32, 127)"])
def test_a_missing_barrier_changes_the_result(card, barrier, neighbour):
    out = torch.zeros(4, 128)
    body = f"__shared__ float s[128]; s[t] = 1; {barrier} out[i] = s[{neighbour}];"
    run(card, body, (4, 128, 1, 0), out=out)
    assert bool((out == 1).all()) == (barrier == "__syncthreads();")


def test_blocks_run_in_a_new_order_each_time(card):
    order, count = torch.zeros(32, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    again = run(card, "order[i] = (*count)++ % 32;", (32, 1, 1, 0), order=order, count=count)
    before = order.tolist()
    again()
    assert sorted(before) == list(range(32))
    assert sorted(before) != before != order.tolist()


def test_shared_memory_starts_as_poison_in_every_block(card):
    out = torch.zeros(3, 2)
    body = """
    __shared__ alignas(16) float fixed[1];
    float* dynamic = fw::dynamic_shared<float>();
    out[2 * i] = *fixed, out[2 * i + 1] = *dynamic;
    *fixed = *dynamic = 1;
    """
    run(card, body, (3, 1, 1, 4), out=out)
    assert out.isnan().all()


def test_an_asynchronous_copy_is_not_there_before_its_wait(card):
    out = torch.ones(4)
    body = "__shared__ fw::Pack<float, 4> s; fw::copy_async16(&s, out, true); fw::copy_async_commit(); *out = s.v[0];"
    run(card, body, (1, 1, 1, 0), out=out)
    assert out[0].isnan()


MISTAKES = {
    "load": ("auto p = *(const fw::Pack<float, 4>*)(x + 2); x[0] = p.v[1];", "misaligned"),
    "store": ("*(fw::Pack<float, 4>*)(x + 1) = fw::Pack<float, 4>{};", "misaligned"),
    "unpack": ("float h[2]; fw::unpack(*(const fw::Pack<float, 2>*)(x + 1), h); x[0] = h[0];", "misaligned"),
    "deadlock": ("if (t % 2) __syncthreads(); else __syncwarp();", "deadlock"),
    "trap": ("__syncthreads(); if (i == 70) fw::trap_out_of_range();", "thread 6 of block 1: index out of range"),
    "division": ("x[0] = t / int(x[1]);", "division by zero"),
    "too early": ("__shared__ int s; fw::store_to_block(&s, 1 - fw::cluster_rank(), 1);", "may not have started"),
    "too late": ("__shared__ int s; fw::cluster_sync(); fw::store_to_block(&s, 1 - fw::cluster_rank(), 1);", "ended"),
}


@pytest.mark.parametrize(("body", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises(card, body, message):
    with pytest.raises(RuntimeError, match=message):
        run(card, body, (2, 64, 2, 0), x=torch.zeros(8))


def test_launches_are_checked(card):
    x = torch.zeros(1)
    launch = BoundLaunch(load(card, kernel_source("", {"x": x})), ((0, 0),), (), Grid(4, 32), first=True)
    for change, message in [
        ({"first": False}, "wait_for_previous_kernel"),
        ({"values": (1,)}, "takes 8 bytes, not 16"),
        ({"geometry": Grid(4, 2048, 1, 0)}, "1024 threads"),
        ({"geometry": Grid(4, 32, 3, 0)}, "divide the grid"),
        ({"geometry": Grid(4, 32, 1, 2**20)}, "shared memory"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            card.launcher([launch._replace(**change)])(x.data_ptr())


# Each is right for n = 32 and overruns by one element for n = 33. A process is slow to start, so each gets a fork.
OVERRUNS = """
import os, torch
from tests.emulation import EmulatedCard
from tests.emulation.handwritten import run

card = EmulatedCard()
preamble = "template <class T> T* tile() { __shared__ T s[32]; return s; }"
for target in ("x", "tile<float>()", "fw::dynamic_shared<float>()"):
    x, n = torch.zeros(32), torch.tensor(32)
    again = run(card, f"if (t < *n) {target}[t] = 1; fw::cluster_sync();", (2, 64, 2, 128), preamble, x=x, n=n)
    n += 1
    if os.fork() == 0:
        again()
        os._exit(0)
    print("caught" if os.wait()[1] else "missed", flush=True)
"""


def test_the_sanitizer_catches_planted_overruns():
    done = run_sanitized("-c", OVERRUNS)
    assert (done.returncode, done.stdout.split()) == (0, ["caught"] * 3), done.stderr
    assert done.stderr.count("ERROR: AddressSanitizer: heap-buffer-overflow") == 2
    assert done.stderr.count("ERROR: AddressSanitizer: global-buffer-overflow") == 1
