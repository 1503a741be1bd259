"""Passes, on printed graphs."""

from textwrap import dedent

import torch

from fusewright.ir.printer import print_graph
from fusewright.ir.verifier import verify
from fusewright.passes.dead_code import drop_dead_code
from fusewright.passes.share import share
from fusewright.plan.split_reductions import split_reductions
from tests.support import lowered


def assert_becomes(graph, rewrite, expected):
    rewrite(graph)
    verify(graph)
    assert print_graph(graph) == dedent(expected).strip()


def test_equal_nodes_are_shared():
    assert_becomes(
        lowered(lambda x: x.sin() * x.clone().sin(), torch.ones(4)),
        share,
        """
        %0: float32[4] = input(0)
        %1: float32[4] = sin(%0)
        %2: float32[4] = mul(%1, %1)
        return %2
        """,
    )


def test_results_keep_their_own_buffers():
    assert_becomes(
        lowered(lambda x: (x.sin(), x.sin()), torch.ones(4)),
        share,
        """
        %0: float32[4] = input(0)
        %1: float32[4] = sin(%0)
        %2: float32[4] = sin(%0)
        return %1, %2
        """,
    )


def test_dead_code_goes_but_random_ops_stay():
    assert_becomes(
        lowered(lambda x: (x.logcumsumexp(0).sin(), torch.rand(2), x.cos())[2], torch.ones(4)),
        drop_dead_code,
        """
        %0: float32[4] = input(0)
        %1 = call(aten.rand.default)
        %2: float32[4] = cos(%0)
        return %2
        """,
    )


def test_a_ragged_split_is_padded_with_the_identity():
    assert_becomes(
        lowered(lambda x: x.amax(0, keepdim=True), torch.ones(250)),
        lambda graph: split_reductions(graph, lambda *_: 4),
        """
        %0: float32[250] = input(0)
        %1: float32[] = full(-inf)
        %2: float32[256] = concat(%0, %1[6]{0}, 0)
        %3: float32[4, 1] = amax(%2[4, 64], (1,))
        %4: float32[1] = amax(%3[4], (0,))
        return %4
        """,
    )
