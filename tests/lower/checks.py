"""Comparisons with eager that also fail if an op was left to PyTorch."""

import torch

from tests.support import clone_args, interpret, lowered


def fallbacks(fn, *args):
    return [node.attr for node in lowered(fn, *args).nodes if node.op == "call"]


def assert_lowered_like_eager(fn, *args, **tolerances):
    assert [call.op for call in fallbacks(fn, *args) if call.reason != "a scalar moves between devices"] == []
    ours, theirs = clone_args(args), clone_args(args)
    torch.testing.assert_close((interpret(fn, *ours), ours), (fn(*theirs), theirs), equal_nan=True, **tolerances)


def assert_same_bits(fn, *args):
    assert_lowered_like_eager(fn, *args, rtol=0, atol=0)
