"""Gathers move ahead of elementwise ops, and a sum with one term needs no reduction."""

import pytest
import torch

from fusewright.heuristics import GENERATED
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.passes.dead_code import drop_dead_code
from fusewright.passes.selections import narrow_selections
from fusewright.plan.planner import force
from tests.fuzz.checking_device import CheckingDevice
from tests.support import assert_matches_eager, lowered


@pytest.fixture(autouse=True)
def checked():
    with CheckingDevice().installed():
        yield


def narrowed(function, *args):
    narrow_selections(graph := lowered(function, *args))
    drop_dead_code(graph)
    assert_matches_eager(function, *args)
    return graph.nodes


def overwrites_its_operand(x, ids):
    y = x * 2
    x.zero_()
    return y[ids]


GATHERS = {
    "rows": (lambda x, ids: (x.half() * x[0].half() + x[:, :1].half())[ids], True),
    "merged_dimensions": (lambda x, ids: (x.exp() + 1).view(-1)[ids], True),
    "also_returned": (lambda x, ids: ((y := x * 2)[ids], y), False),
    "overwritten": (overwrites_its_operand, False),
}


@pytest.mark.parametrize("name", GATHERS)
def test_a_gather_goes_first(name):
    function, moves = GATHERS[name]
    nodes = narrowed(function, torch.randn(40, 3), torch.tensor([-1, 7]))
    assert moves == all(node.layout.numel < 120 for node in nodes if node.op in ELEMENTWISE)


@pytest.mark.parametrize(("start", "other", "reduces"), [(0, 0.0, False), (1, 0.0, True), (0, 1.0, True)])
def test_a_sum_of_one_term(start, other, reduces):
    def total(x, chosen):
        return torch.where(torch.arange(6)[start : start + 5] == chosen, x, other).float().sum(1)

    nodes = narrowed(total, torch.randn(4, 1).half(), torch.tensor([[-1], [0], [4], [5]]))
    assert reduces == any(node.op == "sum" for node in nodes)


def test_a_gather_stops_where_a_product_is_rounded():
    def loss(x, weight, bias, labels):
        return torch.nn.functional.cross_entropy(torch.addmm(bias, x, weight).float(), labels)

    args = *(torch.randn(sizes).bfloat16() for sizes in ((4, 8), (8, 64), 64)), torch.randint(64, (4,))
    graph = lowered(loss, *args)
    force(graph, GENERATED)
    narrow_selections(graph)
    drop_dead_code(graph)
    assert {node.args[0].dtype for node in graph.nodes if node.op == "gather"} == {torch.bfloat16}
