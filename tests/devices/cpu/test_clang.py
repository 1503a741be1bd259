"""The CPU's headers also build with clang, whose built-ins differ from those of g++."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from fusewright import devices
from fusewright.devices.cpu import CpuDevice
from fusewright.devices.cpu.toolchain import CppToolchain
from tests.devices import quantized
from tests.support import assert_matches_eager, compiled_trace

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")]


UNPACK, CODES = quantized.table("cpu", torch.float32, 32, 64)


def fn(x, weight, wide, keys, *codes):
    hidden = F.gelu(F.linear(F.rms_norm(x, x.shape[-1:]), weight)) + F.linear(x * 2, UNPACK(*codes))
    attended = F.scaled_dot_product_attention(hidden.view(1, 2, 2, 16), keys, keys)
    return attended, (wide.t() * 2).contiguous().exp(), wide.float().softmax(0).cumsum(1).bfloat16()


@pytest.mark.parametrize("march", [None, "x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_with_clang(monkeypatch, march):
    """The kernels for this processor are run, and those for others are only compiled."""
    monkeypatch.setenv("CXX", "clang++")
    device = CpuDevice()
    device.toolchain = CppToolchain(march=march)
    args = torch.randn(2, 64), torch.randn(32, 64), torch.randn(70, 90).double(), torch.randn(1, 2, 40, 16), *CODES
    with devices.override(torch.device("cpu"), device):
        if march is None:
            assert_matches_eager(fn, *args, rtol=1e-2, atol=1e-4)
        else:
            sources = compiled_trace(fn, *args)[0].sources()
            assert sources and all(device.toolchain.compile(source.text, source.name) for source in sources)
