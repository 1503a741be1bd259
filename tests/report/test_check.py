import re
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import fusewright
from fusewright import devices
from fusewright.devices import render
from fusewright.devices.cpu import CpuDevice
from fusewright.runtime.caches import kernel_cache
from fusewright.runtime.inspect.bounds import Bounds
from tests.conftest import CPU
from tests.support import compiled_trace

CHECK = {"check": True}


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Makes the code generators spell one op wrongly."""

    def miswrite(wrong, right):
        spelled = render.Writer.line
        monkeypatch.setattr(render.Writer, "line", lambda out, text="": spelled(out, text.replace(right, wrong)))
        kernel_cache._schedules.cache_clear()

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield miswrite
    kernel_cache._schedules.cache_clear()


@pytest.fixture
def compared(monkeypatch):
    """The number of elements in each comparison that is made."""
    counts, misses = [], Bounds.misses
    monkeypatch.setattr(Bounds, "misses", lambda *args: counts.append(args[2].numel()) or misses(*args))
    return counts


def two_kernels(x):
    ordered = (x * 2).logcumsumexp(-1)
    return torch.maximum(ordered, x).softmax(-1)


@pytest.mark.parametrize("door", ["jit", "compile"])
def test_a_planted_fault_is_named_and_reproduced(door, target, plant, monkeypatch, fresh_dynamo, capsys):
    plant("fw::minimum(", "fw::maximum(")
    if door == "jit":
        compiled = fusewright.jit(two_kernels, options=CHECK)
    else:
        compiled = torch.compile(two_kernels, backend="fusewright", options=CHECK)
    x = torch.randn(7, 41, device=target)[1:]
    with pytest.raises(fusewright.CheckError) as caught:
        for _ in range(3):
            compiled(x)
    first_line = str(caught.value).splitlines()[0]
    assert f"{__file__}:{two_kernels.__code__.co_firstlineno + 2}" in first_line and "fw_row" in first_line

    script = re.search(r"run (.*repro\.py)", str(caught.value))[1]
    assert len(Path(script).read_text().splitlines()) < 40
    with pytest.raises(fusewright.CheckError, match=re.escape(first_line)):
        runpy.run_path(script)
    monkeypatch.undo()
    kernel_cache._schedules.cache_clear()
    runpy.run_path(script)
    assert "agrees" in capsys.readouterr().out


def test_a_lost_rounding_is_found(plant):
    plant("(fw::mul(", "fw::rounded<fw::bf16>(fw::mul(")
    x = torch.randn(100).bfloat16()
    with pytest.raises(fusewright.CheckError, match="elements are wrong"):
        compiled_trace(lambda x: x * x + x, x, options=CHECK)[1]()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_product_that_drops_one_term_is_found(dtype, monkeypatch):
    schedule = CpuDevice.schedule
    monkeypatch.setattr(
        CpuDevice, "schedule", lambda self, kernels, sizes: schedule(self, [replace(kernels[0], inner=(1023,))], sizes)
    )
    x, weight = torch.randn(1, 1024).to(dtype), torch.randn(64, 1024).to(dtype)
    with devices.override(CPU, CpuDevice()), pytest.raises(fusewright.CheckError, match="fw_product"):
        compiled_trace(lambda x, w: F.silu(F.linear(F.rms_norm(x, [1024]), w)), x, weight, options=CHECK)[1]()


def test_a_wrong_write_in_place_is_found(plant):
    plant("fw::sub(", "fw::add(")
    cache, rows = torch.zeros(9, 5), torch.tensor([7, 2])
    with pytest.raises(fusewright.CheckError, match="10 of 45 elements"):
        compiled_trace(lambda c, i, x: c.index_copy_(0, i, x + 1), cache, rows, torch.randn(2, 5), options=CHECK)[1]()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_has_several_right_answers_raises_no_alarm(dtype, device, compared):
    def touchy(x, index):
        centred = x - x.mean(-1, keepdim=True)
        signs = (centred.sum(-1) > 0) + x.softmax(-1).argmax(-1) + (centred.exp() * 100).floor().sum(-1)
        last = torch.zeros(3, 500, dtype=x.dtype, device=x.device).index_put_((index,), x)
        return signs, last, torch.zeros_like(last).index_add_(0, index, F.gelu(x)), (x - x.abs()).log()

    x = torch.randn(40, 500, device=device).to(dtype)
    compiled_trace(touchy, x, torch.randint(3, (40,), device=device), options=CHECK)[1]()
    assert sum(compared) > x.numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_decoder_raises_no_alarm(dtype, device, compared):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, dtype).eval()
    model.forward = fusewright.jit(model.forward, options=CHECK)
    prompt = torch.tensor([[5, 6, 7]], device=device)
    model.generate(prompt, min_new_tokens=6, max_new_tokens=6, cache_implementation="static", disable_compile=True)
    assert len(compared) > 15


def test_gradients_and_changing_sizes_are_checked(compared, fresh_dynamo):
    compiled = torch.compile(lambda x: x.tanh().sum(-1), backend="fusewright", options=CHECK, dynamic=True)
    for rows in (3, 5):
        compiled(torch.randn(rows, 20, requires_grad=True)).sum().backward()
        assert compared[-1] == rows * 20 and rows in compared
