"""`explain`, `profile` and `last_run` on a loaded file."""

import torch
from torch.export import Dim

import fusewright


class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(40))

    def forward(self, x):
        self.total += x.sum(0)
        return x.softmax(-1).logcumsumexp(0)


def test_reports_on_a_loaded_file(tmp_path, device):
    x = torch.randn(6, 40, device=device)
    fusewright.export(Tally().to(device), (x,), tmp_path / "tally.fw", dynamic_shapes=({0: Dim("rows", max=8)},))
    tally = fusewright.load(tmp_path / "tally.fw")
    assert not fusewright.last_run(tally).timeline

    report = fusewright.profile(tally, x)
    assert any("row" in kernel.scheduler for kernel in report.kernels) and all(x.seconds for x in report.entries)
    assert [call.name for call in report.fallbacks] == ["aten.logcumsumexp"] and report.kernels[0].name in str(report)
    assert report.kernels[0].name in report.html(tmp_path / "report.html").read_text()
    assert not tally.state["total"].any()

    tally(x[:3])
    assert fusewright.last_run(tally).fallbacks[0].bytes_moved == 2 * 3 * 40 * 4
