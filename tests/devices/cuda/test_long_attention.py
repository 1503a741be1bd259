"""The tiled attention template, at sizes small enough for the emulator and the sanitizer."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

import fusewright
from tests.devices.cuda.test_attention import TOLERANCES, attend, operands, reference
from tests.support import compiled_trace, schedulers_of


@pytest.mark.parametrize(
    ("dtype", "keys", "causal"), [(torch.bfloat16, 70, True), (torch.float32, 70, False), (torch.bfloat16, 1100, False)]
)
def test_many_queries(gpu, monkeypatch, dtype, keys, causal):
    monkeypatch.setattr("fusewright.devices.cuda.attention.choice.MAX_BYTES_READ", 0)
    args = (*(x.clone() for x in operands(gpu, dtype, 1, 1, 1, 70, keys, 32)), None, causal)
    compiled, run = compiled_trace(attend, *args)
    assert schedulers_of(compiled) == ["attention_tiled"] * (1 + (keys > 1024))
    torch.testing.assert_close(run().double(), reference(*args), atol=TOLERANCES[dtype], rtol=0)


def test_heads_too_large_for_shared_memory(gpu, fresh_dynamo):
    def capped(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: 5 * torch.tanh(score / 5))

    args = [torch.randn(1, 2, length, 288, device=gpu) for length in (19, 45, 45)]
    compiled = torch.compile(capped, backend="fusewright")
    scores = 5 * torch.tanh(args[0] @ args[1].mT / 288**0.5 / 5)
    torch.testing.assert_close(compiled(*args), scores.softmax(-1) @ args[2], atol=1e-4, rtol=0)
    assert [kernel.scheduler for kernel in fusewright.last_run(compiled).kernels] == ["attention_plain"]
