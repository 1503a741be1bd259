import pytest
import torch

from fusewright.ir.layout import Layout
from fusewright.ir.verifier import InvalidGraph, verify
from tests.support import lowered


def graph():
    def fn(x):
        x[0] = 1
        return x.sin() + x

    return lowered(fn, torch.ones(4))


def node(graph, op):
    return next(node for node in graph.nodes if node.op == op)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.nodes.reverse(), "does not come before it"),
        (lambda g: setattr(node(g, "sin"), "args", (node(g, "input").whole,)), "has been overwritten"),
        (lambda g: setattr(node(g, "sin"), "dtype", torch.float64), "wrong dtype"),
        (lambda g: setattr(node(g, "sin"), "layout", Layout.dense([5])), "other sizes"),
        (lambda g: setattr(node(g, "sin"), "op", "mul"), "number of operands"),
        (lambda g: setattr(node(g, "sin"), "op", "sine"), "not a primitive"),
        (lambda g: setattr(node(g, "sin"), "device", torch.device("meta")), "another device"),
        (lambda g: g.nodes.pop(), "returns a missing"),
    ],
)
def test_damaged_graphs_are_rejected(damage, message):
    damaged = graph()
    damage(damaged)
    with pytest.raises(InvalidGraph, match=message):
        verify(damaged)
