"""What the operator database does not reach: errors, refusals, layouts and backward ops."""

import math

import pytest
import torch

from fusewright.ir import interpreter
from fusewright.lower.driver import lower
from fusewright.lower.trace import Call
from tests.lower.checks import assert_lowered_like_eager, fallbacks
from tests.support import assert_matches_eager, lowered, record

F = torch.nn.functional
aten = torch.ops.aten


INDEXING = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index": lambda x, i: x[i],
    "index_select_rows": lambda x, i: x.index_select(0, i),
    "index_select_columns": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "index_put": lambda x, i: x.index_put((i,), x[0]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_add_scaled": lambda x, i: x.index_add(0, i, x[:1], alpha=2),
    "index_add_vector": lambda x, i: x[0].index_add(0, i, x[0, :1]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
}


@pytest.mark.parametrize("position", [-5, -1, 4])
@pytest.mark.parametrize("name", INDEXING)
def test_indices_wrap_or_raise_as_in_eager(name, position):
    fn, x, index = INDEXING[name], torch.randn(4, 4), torch.tensor([position])
    graph = lowered(fn, x, torch.tensor([0]))
    assert all(node.op != "call" for node in graph.nodes)
    try:
        expected = fn(x, index)
    except (IndexError, RuntimeError) as error:
        with pytest.raises(type(error)):
            interpreter.interpret(graph, [x, index])
    else:
        torch.testing.assert_close(interpreter.interpret(graph, [x, index])[0], expected)


def assign_under_masks(x):
    x[x > 1] = 0.5
    x[:, x[0, :, :, 0] < 0] = -1
    return x.index_put((x[..., 0] < 0,), x.new_ones(()), accumulate=True)


def batch_norms(x):
    mean, variance = x[0, :, 0, 0].contiguous(), x[1, :, 0, 0].abs()
    return (
        F.batch_norm(x, mean, variance, variance, mean),
        aten._native_batch_norm_legit_no_training(x, None, mean, mean, variance, 0.1, 1e-5)[0],
        aten._batch_norm_no_update(x, variance, None, mean, variance, 0.1, 1e-5)[0],
        F.instance_norm(x),
    )


def pool_with_ties(x):
    x = x.round().masked_fill(x < 0.5, -math.inf).masked_fill(x > 2, math.nan)
    return [F.max_pool2d(x, 3, 2, 1, dilation, ceil, True) for dilation in (1, 2) for ceil in (False, True)]


def safe_softmax_of_masked_rows(x):
    return aten._safe_softmax(x.masked_fill(x[..., :1] < 0, -math.inf), -1)


ON_IMAGES = {
    "masks": assign_under_masks,
    "batch_norms": batch_norms,
    "pool_with_ties": pool_with_ties,
    "safe_softmax": safe_softmax_of_masked_rows,
    "group_norm": lambda x: F.group_norm(x, 2, x[0, :, 0, 0].contiguous(), x[1, :, 0, 0].contiguous()),
    "upsample": lambda x: [F.interpolate(x, scale_factor=factor) for factor in (2, 3, 1.7, 0.6)],
    "crop_and_pad": lambda x: [F.pad(x, (-2, 3, 1, -1), mode) for mode in ("constant", "reflect", "replicate")],
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "out": lambda x: (torch.add(x, 1, out=x.double()), torch.sum(x, 1, out=x[:, 0].double())),
    "reduce_nothing": lambda x: (x[:0].sum(0), x[:0].mean(0), x[:0].any(0), x[:0].all(0), x[:0].logsumexp(0)),
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", ON_IMAGES)
def test_on_images(name, memory_format):
    assert_lowered_like_eager(ON_IMAGES[name], torch.randn(2, 8, 7, 9).contiguous(memory_format=memory_format))


@pytest.mark.parametrize("eps", [None, 1e-3])
def test_fused_rms_norm(eps):
    """On the CPU the op is a composite, so the call is written into the trace by hand."""
    x, weight = torch.randn(3, 16) * 1e-3, torch.randn(16)
    trace, inputs, _ = record(lambda x, weight: (x * weight, x[:, :1] * 2), x, weight)
    rows, scales = trace.inputs
    trace.calls = [Call(aten._fused_rms_norm.default, (rows, [16], scales, eps), {}, tuple(trace.outputs), "")]
    graph = lower(trace)
    assert all(node.op != "call" for node in graph.nodes)
    torch.testing.assert_close(interpreter.interpret(graph, inputs), aten._fused_rms_norm(x, [16], weight, eps))


LAYERS = {
    "relu": lambda x, w: F.relu(x),
    "leaky_relu": lambda x, w: F.leaky_relu(x, 0.2),
    "sigmoid": lambda x, w: x.sigmoid(),
    "tanh": lambda x, w: x.tanh(),
    "silu": lambda x, w: F.silu(x),
    "gelu": lambda x, w: F.gelu(x),
    "gelu_tanh": lambda x, w: F.gelu(x, approximate="tanh"),
    "softmax": lambda x, w: x.softmax(1),
    "log_softmax": lambda x, w: x.log_softmax(-1),
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w * 2),
    "plain_layer_norm": lambda x, w: F.layer_norm(x, x.shape[1:]),
    "select_and_slice": lambda x, w: x[-1, 1::2],
    "embedding": lambda x, w: F.embedding(torch.arange(12).view(3, 4) % 5, x[0], padding_idx=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients(name):
    def gradients(x, w):
        with torch.enable_grad():
            leaves = x.detach().requires_grad_(), w.detach().requires_grad_()
            y = LAYERS[name](*leaves) * leaves[1]
            return torch.autograd.grad(y, leaves, y.detach().cos())

    assert_lowered_like_eager(gradients, torch.randn(3, 5, 16), torch.randn(16))


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: torch.cat([x] * 9), "more than 8"),
        (lambda x: x.half().index_add(0, x[0].long() * 0, x.half()), "no atomic operations"),
        (lambda x: x.long() ** x.long().abs(), "exponent"),
        (lambda x: F.avg_pool2d(x[None], 6), "window"),
    ],
)
def test_refusals_say_why(fn, reason):
    (call,) = fallbacks(fn, torch.randn(6, 6))
    assert reason in call.reason


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(target, dim):
    direction = torch.randn(6, 5, 7, device=target)
    length = torch.rand_like(torch.norm_except_dim(direction, 2, dim))
    assert_matches_eager(lambda v, g: torch._weight_norm_interface(v, g, dim), direction, length)
