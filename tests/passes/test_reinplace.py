"""Functional writes become writes in place, so that a cache is never copied."""

import pytest
import torch

from fusewright.frontend import dynamo
from fusewright.program.program import KernelStep
from tests.support import assert_matches_eager, compiled_trace


@torch.library.custom_op("reinplace::bump", mutates_args=["first", "others"])
def bump(first: torch.Tensor, others: list[torch.Tensor]) -> None:
    for amount, tensor in enumerate([first, *others], 1):
        tensor.add_(amount)


def test_a_functional_update_that_is_copied_back_is_one_write():
    def fn(cache, rows, x):
        cache.copy_(cache.index_copy(0, rows, x).index_copy(0, rows + 1, x * 2))

    assert_matches_eager(fn, torch.randn(500, 8), torch.tensor([3, 7]), torch.randn(2, 8), kernels=2)


def test_a_copy_stays_where_the_old_value_is_read_and_says_why():
    def fn(x, rows):
        old = x.logcumsumexp(0)
        new = old.index_fill(0, rows, 0)
        return new * old

    args = torch.randn(50, 8), torch.tensor([3, 7])
    assert_matches_eager(fn, *args, fallbacks=1)
    (copy,) = compiled_trace(fn, *args)[0].program.copies
    line = fn.__code__.co_firstlineno
    assert copy[:2] == (f"{__file__}:{line + 2}", f"{__file__}:{line + 3} reads the old value")


@pytest.mark.parametrize("second_version", [False, True])
def test_a_functionalised_custom_op_writes_its_views_in_place(second_version, monkeypatch, fresh_dynamo):
    def fn(cache, other, weight):
        bump(cache[:, :4], [cache[:, 4:], other] if second_version else [other])
        bump(cache[1], [])
        return weight * 2

    programs, compile_trace = [], dynamo.Compiled
    monkeypatch.setattr(dynamo, "Compiled", lambda *args: programs.append(compile_trace(*args)) or programs[-1])
    ours, theirs = ([torch.zeros(100, 8), torch.zeros(300), torch.ones(3, requires_grad=True)] for _ in range(2))
    with torch._inductor.config.patch(enable_auto_functionalized_v2=second_version):
        torch.compile(fn, backend="fusewright")(*ours)
    fn(*theirs)
    torch.testing.assert_close(ours, theirs)
    steps = [step for stage in programs[0].program.stages for step in stage.steps if isinstance(step, KernelStep)]
    assert [kernel.outer for step in steps for kernel in step.kernels] == [(3,)]
