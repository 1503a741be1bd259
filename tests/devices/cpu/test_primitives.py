"""Every elementwise primitive in every dtype, against eager."""

import math

import pytest
import torch

from fusewright.devices.cpu.generic import generic
from fusewright.ir.primitives import DTYPES, ELEMENTWISE, FLOAT8S, compute_type
from tests.devices.cpu.by_hand import Sketch


def safe(divisor):
    """Eager traps on the lowest integer by -1."""
    return torch.where(divisor.long() == -1, 1, divisor)


REFERENCES = {
    "quotient": lambda a, b: (a - torch.fmod(a, safe(b))) // safe(b) * torch.where(b == safe(b), 1, -1),
    "rest": lambda a, b: torch.fmod(a, safe(b)),
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "normal_cdf": lambda x: (1 + torch.erf(x * math.sqrt(0.5))) / 2,
}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-40, 1e-7, 88.5, -100.0, 65520, 3e38, math.inf, -math.inf, math.nan]
PORTABLE = ("-DFW_PORTABLE=16",)


def samples(dtype, count=301):
    if dtype.is_floating_point:
        special = torch.tensor(SPECIAL, dtype=torch.float64)[torch.randint(len(SPECIAL), (count,))]
        return torch.where(torch.rand(count) < 0.5, special, torch.randn(count, dtype=torch.float64) * 3).to(dtype)
    if dtype == torch.bool:
        return torch.rand(count) < 0.5
    limits = torch.iinfo(dtype)
    ends = torch.tensor([limits.min, limits.max, -1, 0])[torch.randint(4, (count,))]
    return torch.where(torch.rand(count) < 0.3, ends, torch.randint(-9, 70, (count,))).to(dtype)


def check_all(dtype, scheduler=None, flags=()):
    torch.manual_seed(0)
    sketch, checks = Sketch([301]), []
    a, b, c, condition = samples(dtype), samples(dtype), samples(dtype), samples(torch.bool)
    divisor = torch.where(b == 0, torch.ones_like(b), b)
    loads = {id(tensor): sketch.load(tensor) for tensor in (a, b, c, condition, divisor)}
    for kind, primitive in ELEMENTWISE.items():
        if dtype in primitive.dtypes and kind != "cast":
            special = {"where": (condition, a, b), "quotient": (a, divisor), "rest": (a, divisor)}
            operands = special.get(kind, (a, b, c)[: primitive.arity])
            result = sketch.output(sketch.op(kind, *(loads[id(operand)] for operand in operands)))
            exact = primitive.cost < 8 and kind != "fma"
            wide = compute_type(dtype) if exact or not dtype.is_floating_point else torch.float64
            reference = REFERENCES.get(kind) or getattr(torch, kind)
            expected = reference(*(x if x is condition else x.to(wide) for x in operands)).to(result.dtype)
            checks.append((kind, result, expected, {"rtol": 0, "atol": 0} if exact and "sqrt" not in kind else {}))
    assert sketch.run(scheduler, flags) == ("generic" if scheduler else "pointwise")
    for kind, result, expected, tolerance in checks:
        torch.testing.assert_close(result, expected, equal_nan=True, msg=lambda m, k=kind: f"{k}: {m}", **tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_vectors(dtype):
    check_all(dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.bool], ids=str)
def test_scalars(dtype):
    check_all(dtype, generic)


def test_vectors_without_an_instruction_set():
    check_all(torch.float16, flags=PORTABLE)


@pytest.mark.parametrize(("widest", "scheduler"), [(4, None), (8, None), (8, generic)])
def test_casts(widest, scheduler):
    dtypes = [dtype for dtype in DTYPES + FLOAT8S if dtype.itemsize <= widest]
    sketch, checks = Sketch([301]), []
    for source in dtypes:
        anything, small = samples(source), (torch.rand(301) * 120).to(source)
        loads = sketch.load(anything), sketch.load(small)
        for target in dtypes:
            # What a float out of an integer's range becomes is undefined.
            bounded = source.is_floating_point and not target.is_floating_point and target != torch.bool
            bounded |= target in FLOAT8S
            result = sketch.output(sketch.op("cast", loads[bounded], dtype=target))
            checks.append((source, result, (anything, small)[bounded].to(target)))
    sketch.run(scheduler)
    for source, result, expected in checks:
        message = f"{source} to {result.dtype}"
        torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=0, equal_nan=True, msg=message)


@pytest.mark.parametrize("flags", [(), PORTABLE])
def test_narrow_floats_round_to_nearest_even(flags):
    patterns = torch.arange(1 << 20, dtype=torch.int32) << 12
    x = torch.cat([patterns, patterns + 1, patterns - 1]).view(torch.float32)
    sketch = Sketch(x.shape)
    loaded = sketch.load(x)
    results = [sketch.output(sketch.op("cast", loaded, dtype=d)) for d in (torch.float16, torch.bfloat16, *FLOAT8S)]
    sketch.run(flags=flags)
    for result in results:
        # PyTorch's versions differ on what overflows float8.
        counts = ~(x.abs() > 448) | (result.dtype not in FLOAT8S)
        expected = x.to(result.dtype).float()[counts]
        torch.testing.assert_close(result.float()[counts], expected, rtol=0, atol=0, equal_nan=True)


def test_vectorised_functions_are_within_two_ulp():
    x = (torch.arange(1 << 19) * 8191 - (1 << 31)).int().view(torch.float32)
    x = torch.cat([x, torch.linspace(-110, 110, 1 << 17), torch.linspace(-4, 4, 1 << 17), torch.tensor(SPECIAL)])
    sketch = Sketch(x.shape)
    loaded = sketch.load(x)
    kinds = ["exp", "exp2", "expm1", "tanh", "erf", "log", "log2", "log1p", "sin", "cos", "normal_cdf"]
    results = [sketch.output(sketch.op(kind, loaded)) for kind in kinds]
    sketch.run()
    for kind, result in zip(kinds, results, strict=True):
        exact = (REFERENCES.get(kind) or getattr(torch, kind))(x.double())
        finite, nearest = exact.float().isfinite(), exact.float().abs()
        torch.testing.assert_close(result[~finite], exact.float()[~finite], equal_nan=True, msg=kind)
        ulp = 2**-24 if kind == "normal_cdf" else torch.nextafter(nearest, torch.tensor(math.inf)) - nearest
        assert ((result - exact).abs() / ulp)[finite].max() <= 2, kind
        assert torch.equal(result.signbit()[x == 0], exact.signbit()[x == 0]), kind
