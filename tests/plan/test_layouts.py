"""The layouts of intermediate tensors."""

import torch
import torch.nn.functional as F

from tests.support import assert_matches_eager, compiled_trace, schedulers_of


def stream(first, *updates):
    x, normed = first.transpose(1, 2), []
    for update in updates:
        x = x + update
        normed.append(F.layer_norm(x, x.shape[-1:]).logcumsumexp(-1))
    return normed, x * 2


def test_a_transposed_residual_stream_turns_to_suit_its_norms(target):
    args = torch.randn(2, 64, 40, device=target), *torch.randn(3, 2, 40, 64, device=target)
    assert_matches_eager(stream, *args, fallbacks=3)
    schedulers = schedulers_of(compiled_trace(stream, *args)[0])
    assert schedulers.count("row") == 3 and not {"column", "reduction"} & set(schedulers)
