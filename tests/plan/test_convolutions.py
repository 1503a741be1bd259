import pytest
import torch
import torch.nn.functional as F

from fusewright.program.program import CallStep
from fusewright.runtime import fallbacks
from tests.support import assert_matches_eager, assert_same, compiled_trace, schedulers_of

CLOSE = {"atol": 2e-2, "rtol": 2e-2}  # cuDNN may use tf32


def weight(device, outputs, inputs, width):
    return torch.randn(outputs, inputs, width, width, device=device) / (inputs * width * width) ** 0.5


def calls_of(compiled):
    return [step for stage in compiled.program.stages for step in stage.steps if isinstance(step, CallStep)]


def network(x, first, second, third, statistics):
    def normed(y):
        return F.batch_norm(y, *statistics)

    x = F.max_pool2d(normed(F.conv2d(x, first, padding=1)).relu(), 3, 2, 1)
    for _ in range(2):
        y = F.conv2d(normed(F.conv2d(x, second, statistics[0], padding=1)).relu_(), third)
        y += x
        x = y.relu()
    return x, x.mean((2, 3))


def network_args(device):
    weights = weight(device, 16, 3, 3), weight(device, 16, 16, 3), weight(device, 16, 16, 1)
    return torch.randn(2, 3, 12, 12, device=device), *weights, torch.rand(4, 16, device=device) + 0.5


def test_the_layout_is_kept_between_convolutions(gpu, monkeypatch):
    monkeypatch.setattr(fallbacks, "_copied", None)  # the results come as they were promised
    args = network_args(gpu)
    compiled, run = compiled_trace(network, *args)
    assert_same(run(), network(*args), **CLOSE)
    assert [call.operands[0].layout.strides[1] for call in calls_of(compiled)] == [1] * 5
    assert len(schedulers_of(compiled)) <= 9


def test_weights_stay_live(gpu):
    args = network_args(gpu)
    _, run = compiled_trace(network, *args)
    run()
    args[2].neg_()
    assert_same(run(), network(*args), **CLOSE)


def written_in_part(y):
    z = y.relu()
    y[:, 1] = 0
    return y, z + y


READERS = {
    "flattened": lambda y: y.flatten(1) * 2,
    "tokens": lambda y: y.flatten(2).mT + 1,
    "group norm": lambda y: F.silu(F.group_norm(y, 2)),
    "fallback": lambda y: y.tanh().logcumsumexp(2) + y,
    "indexed": lambda y: y.relu()[:, torch.tensor([3, 0])],
    "joined": lambda y: torch.cat([y, y[:, 2:4].flip(3)], 1).permute(0, 2, 3, 1).softmax(-1),
    "upsampled": lambda y: F.interpolate(y, scale_factor=2),
    "written in part": written_in_part,
}


@pytest.mark.parametrize("name", READERS)
def test_other_readers_see_eagers_layout(gpu, name):
    def fn(x, w, bias):
        return READERS[name](F.conv2d(x, w, bias))

    args = torch.randn(2, 4, 7, 6, device=gpu), weight(gpu, 8, 4, 3), torch.randn(8, device=gpu)
    assert_matches_eager(fn, *args, fallbacks=None, **CLOSE)


@pytest.mark.parametrize(("channels", "groups", "side"), [(1, 1, 5), (8, 8, 5), (8, 2, 5), (8, 1, 1)])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_unusual_convolutions(gpu, convolve, channels, groups, side):
    def fn(x, w, bias):
        return convolve(x, w, bias, padding=1, groups=groups).relu()

    x, w = torch.randn(2, channels, side, side, device=gpu), weight(gpu, channels, channels // groups, 3)
    assert_matches_eager(fn, x, w, torch.randn(channels, device=gpu), fallbacks=1, **CLOSE)


def test_symbolic_sizes(gpu, fresh_dynamo):
    compiled, (_, *rest) = torch.compile(network, backend="fusewright"), network_args(gpu)
    for batch, side in ((2, 12), (3, 14), (4, 9)):
        x = torch.randn(batch, 3, side, side, device=gpu)
        assert_same(compiled(x, *rest), network(x, *rest), **CLOSE)


@pytest.mark.parametrize(
    ("channels", "width", "stride", "padding"), [(3, 7, 2, 3), (3, 4, 4, 0), (1, 3, (2, 3), (1, 0)), (2, 5, 3, 4)]
)
def test_a_stride_over_few_channels_becomes_channels(gpu, channels, width, stride, padding):
    def fn(x, w):
        return F.conv2d(x, w, None, stride, padding)

    args = torch.randn(2, channels, 19, 22, device=gpu), weight(gpu, 8, channels, width)
    compiled, run = compiled_trace(fn, *args)
    assert_same(run(), fn(*args), **CLOSE)
    (call,) = calls_of(compiled)
    assert call.operands[0].layout.sizes[1] % 4 == 0


@pytest.mark.parametrize(("width", "stride", "padding"), [(7, 2, 3), (4, 2, 1), (3, (2, 3), 0), ((4, 5), 4, 2)])
def test_a_nan_reaches_only_the_windows_that_hold_it(gpu, width, stride, padding):
    def fn(x, w):
        return F.conv2d(x, w, None, stride, padding)

    x, w = torch.randn(8, 3, 19, 22), torch.rand(8, 3, *torch.tensor(width).expand(2).tolist()) / 8
    for image in range(8):
        x[image, image % 3, 2 * image + image // 4, 21 - image] = torch.nan
    compiled, run = compiled_trace(fn, x.to(gpu), w.to(gpu))
    torch.testing.assert_close(run().cpu(), fn(x, w), equal_nan=True, **CLOSE)
    assert calls_of(compiled)[0].operands[0].layout.sizes[1] > 3


def test_group_norm_is_one_kernel_between_convolutions_and_takes_the_bias(gpu):
    def fn(x, w, bias):
        return F.conv2d(F.group_norm(F.conv2d(x, w, bias), 2), w)

    args = torch.randn(2, 8, 9, 9, device=gpu), weight(gpu, 8, 8, 3), torch.randn(8, device=gpu)
    assert_matches_eager(fn, *args, fallbacks=2, schedulers=["pointwise", "row", "pointwise"], **CLOSE)


def test_depthwise_convolutions_move_on_the_cpu():
    def fn(x, w, bias):
        return F.conv2d(F.conv2d(x, w, bias, groups=8).relu(), w, groups=8)

    args = torch.randn(2, 8, 9, 9), weight("cpu", 8, 1, 3), torch.randn(8)
    compiled, run = compiled_trace(fn, *args)
    assert_same(run(), fn(*args))
    assert [call.operands[0].layout.strides[1] for call in calls_of(compiled)] == [1, 1]
