"""Values that Python reads are checked on each call, before any write."""

import pytest
import torch
from torch.testing import assert_close

from fusewright import FusewrightWarning, jit

READERS = {
    "bool": lambda x, n: x + 1 if (n > 1).all() else x - 1,
    "item": lambda x, n: x[: n[0].item()] * 2,
    "tolist": lambda x, n: x * sum(n.tolist()),
    "equal": lambda x, n: x * 2 if torch.equal(n, torch.ones_like(n)) else x * 3,
    "index": lambda x, n: x[n[0]] * 2,
    "tensor of tensors": lambda x, n: x[:2] * torch.tensor([n[0], n[1] + 1], device=x.device),
    "tensor_split": lambda x, n: torch.tensor_split(x * 2, n.cpu()),
    "mask": lambda x, n: x[torch.arange(4, device=x.device) < n[0]].exp(),
    "nonzero": lambda x, n: (n - 1).nonzero() + 1,
    "read after a dynamic size": lambda x, n: x * int(n[n > 1].sum()),
}


@pytest.mark.parametrize("reader", READERS)
def test_each_value_gets_its_recording(reader, device, settle, compiled):
    fn, x = READERS[reader], torch.randn(4, device=device)
    f, values = jit(fn, strict=True), [torch.tensor(n, device=device) for n in ([1, 1], [2, 3])]
    for n in values:
        settle(f, fn, x, n)
    for n in values:
        assert_close(compiled(f, x + 1, n), fn(x + 1, n))


def test_dynamic_size_uses_new_elements(settle, compiled):
    def fn(x):
        return x[x > 0] * 2

    f = jit(fn, strict=True)
    settle(f, fn, torch.tensor([1.0, -1, 2]))
    assert_close(compiled(f, torch.tensor([-1.0, 5, 7])), torch.tensor([10.0, 14]))


def test_a_mismatch_comes_before_any_write():
    def fn(count, flag):
        count.add_(1)
        return count * 2 if flag else count * 3

    f, count = jit(fn, strict=True), torch.zeros(2)
    for number, flag in enumerate([True] * 3 + [False] * 3 + [True, False], start=1):
        assert_close(f(count, torch.tensor(flag)), torch.full((2,), number * (2.0 if flag else 3.0)))
    assert f.is_compiled(count, torch.tensor(True)) and count[0] == 8


def test_ever_new_values_run_eagerly(settle, recordings):
    def fn(x):
        return x / x.max().item()

    f, x = jit(fn), torch.ones(3)
    settle(f, fn, x)
    with pytest.warns(FusewrightWarning, match=r"keeps changing \(.*test_probes.py") as warned:
        for number in range(2, 40):
            assert_close(f(x * number), x)
    assert len(warned) == 1 and len(recordings()) < 12 and f.is_compiled(x)


@pytest.mark.parametrize(
    "fn", [lambda x: x * 2 if x.add_(1).sum() > 9 else x * 3, lambda x: x * bool(torch.rand(1) < 2)]
)
def test_value_that_cannot_be_checked_in_time(fn):
    f, ours, theirs = jit(fn), torch.zeros(2), torch.zeros(2)
    with pytest.warns(FusewrightWarning, match="reads a value that depends on"):
        for _ in range(7):
            assert_close(f(ours), fn(theirs))


@torch.library.custom_op("jit_tests::positives", mutates_args=[])
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


@positives.register_fake
def _(x):
    return x.new_empty(torch.library.get_ctx().new_dynamic_size())


def test_custom_op_with_a_dynamic_size(settle):
    def fn(x):
        return positives(x - 1) * 2

    f = jit(fn, strict=True)
    settle(f, fn, torch.tensor([3.0, 0, 2]))
    settle(f, fn, torch.tensor([3.0, 0, 0]))


def test_values_that_follow_from_sizes_need_no_probe(settle):
    def fn(x):
        return x * sum(int(n) for n in torch.arange(len(x)))

    settle(jit(fn, strict=True), fn, torch.randn(40))


def test_too_many_reads():
    f, x = jit(lambda x: x * sum(float(n) for n in x)), torch.ones(40)
    with pytest.warns(FusewrightWarning, match="reads 40 values"):
        assert_close(f(x), x * 40)
