"""The pointwise and transpose schedulers."""

import pytest
import torch

from fusewright.fusion.kernel import Affine
from fusewright.ir.primitives import Indexed
from tests.devices.cpu.by_hand import Sketch


def add(x, y):
    sketch = Sketch(x.shape)
    return sketch, sketch.output(sketch.op("add", sketch.load(x), sketch.load(y)))


def test_one_source_serves_every_size_and_stays_inside_its_rows():
    sources = set()
    for length in [4, 7, 8, 17, 64, 65, 1000, 20001]:
        x, y, frame = torch.randn(5, length), torch.randn(length), torch.zeros(5, length + 9)
        sketch = Sketch(x.shape)
        sketch.store(frame[:, 1:-8], sketch.op("add", sketch.load(x), sketch.load(y)))
        launch, run = sketch.bind()
        run()
        sources.add((launch.scheduler, launch.source))
        assert torch.equal(frame, torch.nn.functional.pad(x + y, (1, 8)))
    assert [scheduler for scheduler, _ in sources] == ["pointwise"]


@pytest.mark.parametrize(
    ("y", "scheduler"),
    [
        (torch.randn(7, 60)[:, ::2], "pointwise"),
        (torch.randn(700, 1).expand(700, 3), "pointwise"),
        (torch.randn(300, 141).T, "transpose"),
        (torch.randn(19, 3, 37).bfloat16().permute(2, 1, 0), "transpose"),
        (torch.randint(9, (33, 18)).T, "transpose"),
    ],
)
def test_layouts(y, scheduler):
    x = y.contiguous() * 3
    sketch, result = add(x, y)
    assert sketch.run() == scheduler
    assert torch.equal(result, x + y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_masked_loads(dtype):
    x = torch.randn(4, 21).to(dtype)
    sketch = Sketch([4, 43])
    inside = sketch.op("inside", dtype=torch.bool, attr=(Affine(-3, (0, 1)), 21))
    zero = sketch.op("number", dtype=dtype, attr="0.0")
    result = sketch.output(sketch.op("where", inside, sketch.load(x, mask=inside, offset=-3), zero))
    assert sketch.run() == "pointwise"
    assert torch.equal(result, torch.nn.functional.pad(x, (3, 19)))


def checked(sketch, index, size, error=IndexError):
    return sketch.op("checked", sketch.load(index), attr=Indexed(size, 1, True, error))


@pytest.mark.parametrize("shape", [(9, 1), (9, 13)])
def test_gather_checks_its_indices(shape):
    table, index = torch.randn(10, 13), torch.randint(-10, 10, shape)
    sketch = Sketch([9, 13])
    result = sketch.output(sketch.load(table[0], checked(sketch, index, 10), steps=[13]))
    assert sketch.run() == "pointwise"
    assert torch.equal(result, table[index, torch.arange(13)])
    for bad in (10, -11, 1 << 40):
        index[-1, -1] = bad
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds .* size 10"):
            sketch.run()


@pytest.mark.parametrize("kind", ["store", "accumulate"])
@pytest.mark.parametrize("shape", [(500, 1), (500, 130)])
def test_scatters_keep_their_order(kind, shape):
    x, index, target = torch.randn(500, 130), torch.randint(7, shape), torch.zeros(7, 130)
    sketch = Sketch(x.shape)
    sketch.store(target[0], sketch.load(x), checked(sketch, index, 7, RuntimeError), steps=[130], kind=kind)
    assert sketch.run() == "pointwise"
    reference = torch.scatter if kind == "store" else torch.scatter_add
    assert torch.equal(target, reference(torch.zeros(7, 130), 0, index.expand(x.shape), x))
    index[3] = 7
    with pytest.raises(RuntimeError, match="out of bounds"):
        sketch.run()


def test_only_a_live_zero_divisor_raises():
    x, divisor = torch.arange(13), torch.full((13,), 3)
    sketch = Sketch([13])
    result = sketch.output(sketch.op("quotient", sketch.load(x), sketch.load(divisor)))
    sketch.run()
    assert torch.equal(result, x // 3)
    divisor[12] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        sketch.run()
