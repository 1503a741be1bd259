"""Arithmetic gives eager's bits, however eager treats the scalar on that device."""

import itertools
import math

import pytest
import torch

from fusewright.ir.build import Value, make
from fusewright.ir.layout import Layout
from fusewright.lower.rules import arithmetic
from fusewright.lower.rules.promotion import result_type
from tests.lower.checks import assert_lowered_like_eager, assert_same_bits
from tests.support import lowered

F = torch.nn.functional
FLOATS = [torch.bfloat16, torch.float16, torch.float32]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 30.0, -30.0, 200.0, -200.0, math.inf, -math.inf, math.nan]

WITH_SCALAR = {
    "add": lambda x, s: x + s,
    "radd": lambda x, s: s + x,
    "sub": lambda x, s: x - s,
    "rsub": lambda x, s: s - x,
    "mul": lambda x, s: x * s,
    "rmul": lambda x, s: s * x,
    "div": lambda x, s: x / s,
    "rdiv": lambda x, s: s / x,
    "floor_divide": lambda x, s: x // s,
    "trunc_divide": lambda x, s: x.div(s, rounding_mode="trunc"),
    "remainder": lambda x, s: x % s,
    "compare": lambda x, s: (x < s, x >= s, x * 0 + s == s),
    "in_place": lambda x, s: x.mul_(s).add_(s).div_(s).sub_(s),
    "chain": lambda x, s: ((x * s + x) / (x - s)).float() * s,
}
WITH_TENSORS = {
    "alpha": lambda x, y: (x.add(y, alpha=0.7312345), x.sub(y, alpha=1.3), x.add(0.3, alpha=3)),
    "addcmul": lambda x, y: (x.addcmul(x, y), x.addcmul(x, y, value=0.7312345)),
    "addcdiv": lambda x, y: x.addcdiv(x, y, value=0.7312345),
    "lerp": lambda x, y: (x.lerp(y, 0.1), x.lerp(y, 0.9)),
    "pow": lambda x, y: (x**2, x**1, x**0, x**-1),
    "clamp": lambda x, y: (x.clamp(-0.7312345, 1.3), x.clamp(min=y)),
    "mixed": lambda x, y: (x * y.long(), x + y.float(), x.long() / y, x.half() * y.bfloat16()),
}


def values(dtype, device, seed=0):
    # A whole number of vectors: eager's loop over the last few elements sometimes rounds differently.
    return (torch.randn(2048, generator=torch.Generator().manual_seed(seed)) * 3).to(device, dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", WITH_SCALAR)
def test_scalar_operands(name, dtype, device):
    numbers = [0.7312345, -1.1, 0.5, 2049]
    tensors = [torch.tensor(0.7312345, dtype=torch.float64), torch.tensor(1.1, device=device), torch.tensor(2049)]
    for scalar in numbers + tensors:
        assert_same_bits(WITH_SCALAR[name], values(dtype, device), scalar)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", WITH_TENSORS)
def test_tensor_operands(name, dtype, device):
    assert_same_bits(WITH_TENSORS[name], values(dtype, device), values(dtype, device, seed=1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_small_powers_round_each_product(dtype, device):
    assert_same_bits(lambda x: (x**3, x**-2), values(dtype, device))


def on_cuda(dtype, sizes=(8,)):
    return make("input", (), 0, dtype, Layout.dense(sizes), torch.device("cuda", 0))


def last_arithmetic(x: Value):
    node = x.node.args[0].node if x.node.op == "cast" else x.node
    return node.op, node.dtype, node.args[1].node.attr


def test_cuda_keeps_scalars_in_float32_and_divides_by_multiplying():
    x, tenth = on_cuda(torch.bfloat16), torch.tensor(0.1).item()
    assert last_arithmetic(arithmetic.add(x, 0.1)) == ("add", torch.float32, tenth)
    assert last_arithmetic(arithmetic.div(x, 10)) == ("mul", torch.float32, tenth)
    assert last_arithmetic(arithmetic.div(x, 8)) == ("mul", torch.bfloat16, 0.125)
    assert last_arithmetic(arithmetic.div(x, on_cuda(torch.float32, ())))[:2] == ("div", torch.bfloat16)


def test_narrow_arithmetic_needs_no_casts():
    x = values(torch.bfloat16, "cpu")
    graph = lowered(lambda x: (x * x + x) * 0.5, x)
    assert [node.op for node in graph.nodes] == ["input", "mul", "add", "full", "mul"]


def test_result_type_is_torchs():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float64]
    operands = [(number, number) for number in (True, 2, 2.5)]
    operands += [(torch.ones(sizes, dtype=dtype), on_cuda(dtype, sizes)) for dtype in dtypes for sizes in ((), (2,))]
    for (a, our_a), (b, our_b) in itertools.product(operands, repeat=2):
        assert result_type(our_a, our_b) == torch.result_type(a, b), (a, b)


UNARY = [
    *(F.relu, F.relu6, F.silu, F.mish, F.softplus, F.logsigmoid, F.elu, F.selu, F.celu, F.leaky_relu, F.hardtanh),
    *(F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, torch.sigmoid, torch.logit, torch.sinc, torch.frac),
    *(torch.sign, torch.signbit, torch.nan_to_num, torch.isinf, torch.reciprocal, torch.argmax, torch.argmin),
]
BINARY = [
    *(torch.floor_divide, torch.remainder, torch.fmod, torch.fmax, torch.minimum, torch.xlogy, torch.logaddexp),
    *(torch.heaviside, torch.copysign, torch.pow, torch.logical_xor),
]


@pytest.mark.parametrize("function", UNARY, ids=lambda function: function.__name__)
def test_unary_special_values(function):
    assert_lowered_like_eager(function, torch.tensor(SPECIAL))


@pytest.mark.parametrize("function", BINARY, ids=lambda function: function.__name__)
def test_binary_special_values(function):
    assert_lowered_like_eager(function, torch.tensor(SPECIAL)[:, None], torch.tensor(SPECIAL))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, -1, -2, 3, 4])
def test_powers_of_special_values(exponent, dtype):
    assert_lowered_like_eager(lambda x: x**exponent, torch.tensor(SPECIAL, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_arithmetic_wraps_and_floors(dtype):
    x = torch.arange(-128, 128).to(dtype)
    assert_same_bits(lambda x: (x * 77 + 300, x // 7, x // -7, x % -7, x.fmod(7), x**5, x < 300, x / 300, x << 3), x)
