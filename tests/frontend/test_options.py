"""`mode=` and `options=` at the torch.compile door."""

import time

import pytest
import torch

import fusewright
from fusewright.frontend import dynamo
from fusewright.options import Options

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def launches():
    return fusewright.stats().kernel_launches


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "Max_Autotune_No_CudaGraphs"])
def test_inductors_modes_are_accepted(mode):
    before = launches()
    assert torch.compile(lambda x: x + 1, backend="fusewright", mode=mode)(torch.ones(3)).tolist() == [2, 2, 2]
    assert launches() == before + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "fastest"}, "Unknown mode 'fastest'.*reduce-overhead"),
        ({"options": {"graphs": True}}, "Unknown option 'graphs'.*cuda_graphs.*skip_layout_checks"),
        ({"options": {"cuda_graphs": "no"}}, "takes True or False"),
        ({"options": {"signature_cache_size": 0}}, "positive int"),
        ({"options": {"skip_layout_checks": ["pack"]}}, "does not name an op"),
    ],
)
def test_bad_settings_name_the_valid_ones(arguments, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="fusewright", **arguments)(torch.ones(3))


@pytest.mark.parametrize("op", ["aten::sort", "aten.sort.stable", torch.ops.aten.sort, torch.ops.aten.sort.default])
def test_an_op_has_many_spellings(op):
    assert Options.parse(None, {"Skip-Layout-Checks": op}).skip_layout_checks == {"aten::sort"}


def test_background_calls_are_eager_until_the_program_is_ready():
    fn = torch.compile(lambda x: x * 3 + 1, backend="fusewright", options={"background": True})
    before, deadline = launches(), time.monotonic() + 60
    assert fn(torch.ones(3)).tolist() == [4, 4, 4] and launches() == before
    while launches() == before:
        assert fn(torch.ones(3)).tolist() == [4, 4, 4] and time.monotonic() < deadline
        time.sleep(0.01)


def test_a_background_failure_surfaces_on_a_later_call(monkeypatch):
    def broken(*args):
        raise fusewright.ToolchainError("planted")

    monkeypatch.setattr(dynamo, "Compiled", broken)
    fn = torch.compile(lambda x: x * 3, backend="fusewright", options={"background": True})
    fn(torch.ones(3))
    with pytest.raises(fusewright.ToolchainError, match="planted"):
        for _ in range(500):
            time.sleep(0.01)
            fn(torch.ones(3))


def test_dynamic_rows_by_a_small_weight_take_the_tiling_of_their_size(gpu):
    weight = torch.randn(2048, 64, device=gpu).bfloat16() / 8
    fn, before = torch.compile(lambda x: (x @ weight.t()).relu(), backend="fusewright"), fusewright.stats()
    for rows in (100, 3, 700):
        x = torch.randn(rows, 64, device=gpu).bfloat16()
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(fn(x), (x @ weight.t()).relu(), rtol=2e-2, atol=2e-2)
    after = fusewright.stats()
    assert (after.fallback_calls, after.kernel_launches) == (before.fallback_calls, before.kernel_launches + 3)


def test_templates_can_be_turned_off():
    x, weight, before = torch.randn(1, 64), torch.randn(64, 256), fusewright.stats().fallback_calls
    for templates in (True, False):
        fn = torch.compile(lambda x: x @ weight, backend="fusewright", options={"templates": templates})
        torch.testing.assert_close(fn(x), x @ weight)
        assert fusewright.stats().fallback_calls == before + (not templates)


def test_a_misaligned_input_compiles_in_the_background_too():
    fn, data = torch.compile(lambda x: x * 5 - 1, backend="fusewright", options={"background": True}), torch.ones(9000)
    for x in (data[:-1], data[1:]):
        before, deadline = launches(), time.monotonic() + 60
        assert fn(x).eq(4).all() and launches() == before
        while launches() == before:
            assert fn(x).eq(4).all() and time.monotonic() < deadline
            time.sleep(0.01)
