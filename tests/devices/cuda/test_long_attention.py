"""The tiled attention template, at sizes small enough for the emulator and the sanitizer."""

import pytest
import torch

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
