"""A bad index on a real card. The trap ends the process's use of CUDA, so each case has a process of its own."""

import subprocess
import sys

import pytest
import torch

SCRIPT = """
import torch, fusewright
from fusewright.frontend.dynamo import backend

table, ids = torch.randn(5, 64, device="cuda"), torch.tensor([1, 2], device="cuda")
compiled = torch.compile(lambda table, ids: {}, backend=backend)
compiled(table, ids)
torch.cuda.synchronize()
stats = fusewright.stats()
print("generated" if stats.kernel_launches and not stats.fallback_calls else stats, flush=True)
ids[1] = {}
try:
    compiled(table, ids)
    torch.cuda.synchronize()
except RuntimeError as error:
    print("raised", error)
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("expression", "bad"), [("table[ids] + 1", 5), ("table.index_add_(0, ids, table[:2] * 2)", -1)]
)
def test_an_index_out_of_range_traps(expression, bad):
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(expression, bad)], capture_output=True, text=True)
    assert "generated" in done.stdout and "raised CUDA error: device-side assert" in done.stdout, done
    assert "index out of range" in done.stdout + done.stderr
