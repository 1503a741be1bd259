"""Runs a generated program one way or another, and compares it with eager."""

import os
import warnings

import hypothesis
import torch

import fusewright.frontend.dynamo
from fusewright.errors import FusewrightWarning
from tests.fuzz.generator import programs
from tests.support import assert_same, compiled_trace, interpret

# FUSEWRIGHT_FUZZ=100 runs a hundred times as many programs, and FUSEWRIGHT_FUZZ_SEED chooses other ones.
SCALE = float(os.environ.get("FUSEWRIGHT_FUZZ", "1"))
SEED = int(os.environ.get("FUSEWRIGHT_FUZZ_SEED", "0"))


def interpreted(function):
    return lambda *args: interpret(function, *args)


def recorded(function):
    return lambda *args: compiled_trace(function, *args)[1]()


def through_dynamo(function, dynamic=True):
    torch.compiler.reset()
    compiled = torch.compile(function, backend=fusewright.frontend.dynamo.backend, dynamic=dynamic)

    def run(*args):
        with warnings.catch_warnings():
            warnings.simplefilter("error", FusewrightWarning)
            return compiled(*args)

    return run


def _sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
    return [addresses.index(address) for address in addresses]


def _memory(tensor):
    """With the elements around it, which nothing may change."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _identical(a, b):
    return (a.dtype, a.stride()) == (b.dtype, b.stride()) and torch.equal(a, b)


def assert_alike(results, args, expected_results, expected_args):
    outcomes = ((results, args), (expected_results, expected_args))
    ours, theirs = ([*made, *given, *map(_memory, given)] for made, given in outcomes)
    if len(ours) != len(theirs) or not all(map(_identical, ours, theirs)):
        assert_same(ours, theirs, exact=True)  # slower, but it allows for NaN, and explains
    assert _sharing([*args, *results]) == _sharing([*expected_args, *expected_results]), "other tensors share memory"


def compare(program, way, device="cpu", checker=None):
    """Gives the number of calls that eager defines."""
    run, compared = way(program.function()), 0
    for call in range(program.calls):
        if (expected := program.expected(call, device)) is not None:
            args = program.arguments(call, device)
            if checker:
                checker.storages = [x.untyped_storage() for x in args]
            assert_alike(run(*args), args, *expected)
            compared += 1
    return compared


def compare_gradients(program):
    """Gradients are fractions where a maximum is tied, so here there is a tolerance, far below any one term."""
    function = program.function()

    def on_copies(*args):
        return function(*[x.clone() for x in args])

    def outcome(run, call):
        args = [x.requires_grad_(x.dtype in (torch.float32, torch.float64)) for x in program.arguments(call)]
        results = run(*args)
        roots, leaves = ([x for x in part if x.requires_grad] for part in (results, args))
        weights = [torch.arange(x.numel()).view(x.shape).remainder(7).sub(3).to(x) for x in roots]
        return results, roots and torch.autograd.grad(roots, leaves, weights, materialize_grads=True)

    compiled, compared = through_dynamo(on_copies, dynamic=None), 0
    for call in range(program.calls):
        try:
            expected = program.expected(call) and outcome(on_copies, call)
        except RuntimeError:  # a write in place destroyed what a gradient needs
            continue
        if expected:
            torch.testing.assert_close(outcome(compiled, call), expected, rtol=1e-4, atol=1e-3, equal_nan=True)
            compared += 1
    return compared


def shrink(program, check, error):
    """Hypothesis sees only a seed, so statements are dropped here, for as long as the same kind of error remains."""
    for candidate in program.simpler():
        try:
            check(candidate)
        except type(error) as smaller:
            return shrink(candidate, check, smaller)
        except Exception:
            continue
    return program, error


def fuzz(check, count, **choices):
    @hypothesis.seed(SEED)
    @hypothesis.settings(
        max_examples=max(int(count * SCALE), 1),
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(programs(**choices))
    def run(program):
        try:
            check(program)
        except Exception as error:
            smallest, cause = shrink(program, check, error)
            raise AssertionError(f"This program differs from eager:{smallest}") from cause

    run()
