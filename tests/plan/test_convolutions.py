import pytest
import torch
import torch.nn.functional as F

from fusewright.frontend import dynamo, saved_layouts
from fusewright.plan import split_reductions
from fusewright.program.program import CallStep
from fusewright.runtime import fallbacks
from fusewright.runtime.compiled import Compiled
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


def test_a_pointwise_convolution_that_is_padded_next_stays_a_call(gpu):
    def calls(padding):
        args = torch.randn(2, 64, 20, 20, device=gpu).bfloat16(), weight(gpu, 128, 64, 1).bfloat16()
        return len(calls_of(compiled_trace(lambda x, w: F.pad(F.conv2d(x, w).relu(), [padding] * 4), *args)[0]))

    assert (calls(0), calls(1)) == (0, 1)


def test_depthwise_convolutions_move_on_the_cpu():
    def fn(x, w, bias):
        return F.conv2d(F.conv2d(x, w, bias, groups=8).relu(), w, groups=8)

    args = torch.randn(2, 8, 9, 9), weight("cpu", 8, 1, 3), torch.randn(8)
    compiled, run = compiled_trace(fn, *args)
    assert_same(run(), fn(*args))
    assert [call.operands[0].layout.strides[1] for call in calls_of(compiled)] == [1, 1]


@pytest.mark.parametrize(
    ("channels", "settings"),
    [(8, {"padding": 2, "dilation": 2}), (8, {"stride": 2, "groups": 2}), (1, {"stride": 5}), (1, {"stride": 3})],
)
def test_a_convolution_in_one_dimension_is_channels_last_too(gpu, channels, settings, monkeypatch):
    def fn(x, first, bias, second):
        return F.conv_transpose1d(F.gelu(F.conv1d(x, first, bias, **settings)), second, stride=2, output_padding=1) * 2

    monkeypatch.setattr(fallbacks, "_copied", None)
    shapes = (2, channels, 53), (16, channels // settings.get("groups", 1), 10), (16,), (16, 8, 3)
    args = [torch.randn(shape, device=gpu) / 3 for shape in shapes]
    compiled, run = compiled_trace(fn, *args)
    assert_same(run(), fn(*args), **CLOSE)
    assert [call.operands[0].layout.strides[1] for call in calls_of(compiled)] == [1, 1]


def test_a_large_group_norm_in_channels_last_folds_its_pixels_first(gpu, monkeypatch):
    monkeypatch.setattr(split_reductions, "MAX_INTERLEAVED_LENGTH", 256)

    def fn(x, w):
        return F.group_norm(F.conv2d(x, w) + 3, 4)

    args = torch.randn(2, 8, 14, 14, device=gpu), weight(gpu, 16, 8, 3)
    compiled, run = compiled_trace(fn, *args)
    assert_same(run(), fn(*args), **CLOSE)
    assert schedulers_of(compiled).count("reduction") >= 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_keeps_the_layout_in_both_passes(gpu, dynamic, fresh_dynamo, monkeypatch):
    programs = []
    monkeypatch.setattr(saved_layouts, "DEVICES", (gpu,))
    monkeypatch.setattr(dynamo, "Compiled", lambda *args: programs.append(Compiled(*args)) or programs[-1])
    monkeypatch.setattr(fallbacks, "_copied", None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def loss(x, first, second, bias):
        y = F.max_pool2d(F.batch_norm(F.conv2d(x, first, padding=1), None, None, training=True).relu(), 2)
        return (F.conv2d(y, second, bias, padding=1) + y).tanh().square().mean()

    shapes = (3, 8, 10, 10), (16, 8, 3, 3), (16, 16, 3, 3), (16,)
    args = [(torch.randn(shape, device=gpu) / 9).requires_grad_() for shape in shapes]
    got = torch.autograd.grad(torch.compile(loss, backend="fusewright", dynamic=dynamic)(*args), args)
    assert_same(got, torch.autograd.grad(loss(*args), args), atol=1e-4, rtol=1e-3)
    calls = [call for program in programs for call in calls_of(program) if "convolution" in str(call.fallback.op)]
    assert [call.operands[1].layout.strides[1] for call in calls] == [1] * 4
    images = [x.layout for x in programs[1].program.inputs if hasattr(x, "layout") and len(x.layout.sizes) == 4]
    assert sum(layout.strides[1] == 1 for layout in images) >= 4
