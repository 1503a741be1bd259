"""Hopper's attention template, at sizes small enough for the emulator and the sanitizer."""

from contextlib import nullcontext

import pytest
import torch

from fusewright import devices, ops
from fusewright.devices.cuda.device import CudaDevice
from tests.devices.cuda.test_attention import TOLERANCES, attend, operands, reference
from tests.emulation import EmulatedCard
from tests.ops import samples
from tests.ops.references import assert_agrees
from tests.support import compiled_trace, schedulers_of

# On the card, the template takes only keys and values that fill 128 KB.
MORE = 5 if torch.cuda.is_available() else 1


@pytest.fixture
def hopper(monkeypatch):
    """A device on which even a small attention gets the template. An emulated block takes several tiles of rows."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr("fusewright.devices.cuda.device.attends", lambda *args: None)
    monkeypatch.setattr("fusewright.devices.cuda.attention.choice.MAX_BYTES_READ", 0)
    monkeypatch.setattr("fusewright.devices.cuda.attention.tiled.pays_on_hopper", lambda *args: True)
    if not torch.cuda.is_available():
        monkeypatch.setattr("fusewright.devices.cuda.attention.hopper.MIN_MAPPED_BYTES", 0)
    emulated = devices.override(torch.device("cpu"), CudaDevice(EmulatedCard((9, 0), 2)))
    with nullcontext() if torch.cuda.is_available() else emulated:
        yield "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("dtype", "sizes", "masking"),
    [
        (torch.bfloat16, (1, 2, 1, 300, 300, 64), "causal"),
        pytest.param(torch.float16, (2, 1, 2, 70, 263, 72), "mask", marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, (1, 1, 1, 130, 200, 256), None, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_dense(hopper, dtype, sizes, masking):
    sizes = (sizes[0] * MORE, *sizes[1:])
    mask = torch.rand(sizes[3:5], device=hopper) < 0.7 if masking == "mask" else None
    args = (*(x.clone() for x in operands(hopper, dtype, *sizes)), mask, masking == "causal")
    compiled, run = compiled_trace(attend, *args)
    assert schedulers_of(compiled)[-1] == "attention_hopper"
    torch.testing.assert_close(run().double(), reference(*args), atol=TOLERANCES[dtype], rtol=0)


def test_a_mask_of_keys_that_ends_inside_a_word(hopper):
    mask = torch.rand(1, 1, 1, 133, device=hopper) < 0.7
    args = (*(x.clone() for x in operands(hopper, torch.bfloat16, 2 * MORE, 1, 2, 70, 133, 64)), mask, False)
    compiled, run = compiled_trace(attend, *args)
    assert schedulers_of(compiled)[-1] == "attention_hopper"
    torch.testing.assert_close(run().double(), reference(*args), atol=TOLERANCES[torch.bfloat16], rtol=0)


@pytest.mark.parametrize(("page_size", "window"), [(16, 100), pytest.param(128, None, marks=pytest.mark.slow)])
def test_ragged_pages(hopper, page_size, window):
    sequences = ((140, 70), (5, 0), (37, 1), (0, 130)) * MORE + ((1100, 2),)
    args = samples.attention_inplace(hopper, torch.bfloat16, sequences, heads=(2, 1), size=64, page_size=page_size)

    def run(*given):
        written = [(x, x.clone()) for x in (*given[3:5], given[8])]
        compiled, call = compiled_trace(ops.attention_inplace, *given)
        for x, before in written:
            x.copy_(before)
        call()
        assert "attention_hopper" in schedulers_of(compiled)

    assert_agrees("attention_inplace", *args, window, run=run)
