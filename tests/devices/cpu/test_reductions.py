"""The row, column and generic schedulers."""

import pytest
import torch

from fusewright.devices.cpu.generic import generic
from tests.devices.cpu.by_hand import Sketch


def softmax(x, inner=1):
    sketch = Sketch(x.shape[:-inner], x.shape[-inner:])
    loaded = sketch.load(x)
    weights = sketch.op("exp", sketch.op("sub", loaded, sketch.op("amax", loaded)))
    return sketch, sketch.store(torch.empty_like(x), sketch.op("div", weights, sketch.op("sum", weights)))


@pytest.mark.parametrize("length", [8, 13, 1024, 1031, 20001])
def test_softmax_computes_each_exponential_once(length):
    x = torch.randn(5, length)
    sketch, result = softmax(x)
    launch, run = sketch.bind()
    run()
    assert launch.scheduler == "row"
    assert launch.source.count("fw::exp(") == 1
    torch.testing.assert_close(result, x.softmax(-1))


@pytest.mark.parametrize(
    ("x", "inner", "scheduler"),
    [
        (torch.randn(6, 5, 24)[..., :19], 2, "row"),
        (torch.randn(6, 50)[:, ::2], 1, "row"),
        (torch.randn(3, 70, 301).mT, 1, "column"),
        (torch.randn(5, 9, 37).permute(2, 0, 1), 2, "column"),
        (torch.randn(100, 3), 1, "column"),
        (torch.randn(2, 2), 1, "generic"),
    ],
)
def test_softmax_in_other_layouts(x, inner, scheduler):
    sketch, result = softmax(x, inner)
    assert sketch.run() == scheduler
    torch.testing.assert_close(result, x.flatten(-inner).softmax(-1).view(x.shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("scheduler", ["row", "column", "generic"])
def test_each_fold(dtype, scheduler):
    x = (torch.randn(21, 21) * 3).to(dtype)
    if dtype.is_floating_point:
        x[2, 3] = x[20, 20] = torch.nan
    x = x.T if scheduler == "column" else x
    sketch = Sketch([21], [21])
    loaded = sketch.load(x)
    results = {kind: sketch.output(sketch.op(kind, loaded), (21, 1)) for kind in ("sum", "prod", "amax", "amin")}
    assert sketch.run(generic if scheduler == "generic" else None) == scheduler
    for kind, result in results.items():
        torch.testing.assert_close(result, getattr(x, kind)(1, keepdim=True).to(dtype), equal_nan=True)


@pytest.mark.parametrize(("x", "scheduler"), [(torch.empty(4, 1 << 20), "row"), (torch.empty(1 << 19, 8).T, "column")])
def test_long_sums_are_accurate(x, scheduler):
    sketch = Sketch(x.shape[:1], x.shape[1:])
    result = sketch.output(sketch.op("sum", sketch.load(x.fill_(0.1))), (len(x), 1))
    assert sketch.run() == scheduler
    torch.testing.assert_close(result.double(), x.double().sum(1, keepdim=True), rtol=1e-6, atol=0)


@pytest.mark.parametrize("x", [torch.empty(9, 16)[:, :0], torch.empty(9, 16)[:0]])
def test_empty_axes(x):
    sketch = Sketch(x.shape[:1], x.shape[1:])
    result = sketch.output(sketch.op("sum", sketch.load(x)), (len(x), 1))
    sketch.run()
    assert torch.equal(result, x.sum(1, keepdim=True))
