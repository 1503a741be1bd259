"""Compares a function with eager through `torch.compile`."""

import warnings

import torch

import fusewright
from fusewright.errors import FusewrightWarning
from tests.support import assert_same, clone_args, tensors


def _copies(args):
    copies = clone_args(args)
    for copy, original in zip(tensors(copies), tensors(args), strict=True):
        copy.requires_grad_(original.requires_grad)
    return copies


def _observed(function, args):
    """The values that a call leaves, and all else that a caller can see of it."""
    args = _copies(args)
    versions = [x.is_inference() or x._version for x in tensors(args)]
    leaves = [x for x in tensors(args) if x.requires_grad and torch.is_grad_enabled()]
    results = function(*args)
    everything = tensors((args, results))
    memories = [x.untyped_storage().data_ptr() if x.numel() else None for x in everything]
    facts = {
        "shared memory": [*map(memories.index, memories)],
        "requires_grad": [x.requires_grad for x in everything],
        "changed": [(x.is_inference() or x._version) != old for x, old in zip(tensors(args), versions, strict=True)],
    }
    roots = [x for x in tensors(results) if x.requires_grad]
    weights = [torch.arange(x.numel()).view(x.shape).sin().to(x) for x in roots]
    gradients = torch.autograd.grad(roots, leaves, weights, allow_unused=True) if roots and leaves else ()
    return (results, args), facts, gradients


def assert_door_matches_eager(function, *calls, dynamic=None, compiles=True, **tolerance):
    """`calls` are tuples of arguments. With `compiles`, it must be one graph, of which some step runs."""
    compiled = torch.compile(function, backend="fusewright", dynamic=dynamic, fullgraph=compiles)
    before = fusewright.stats()
    for args in calls:
        want, want_facts, want_gradients = _observed(function, args)
        with warnings.catch_warnings():
            warnings.simplefilter("error" if compiles else "ignore", FusewrightWarning)
            got, facts, gradients = _observed(compiled, args)
        assert_same(got, want, **tolerance)
        assert facts == want_facts
        torch.testing.assert_close(gradients, want_gradients, equal_nan=True, **tolerance)
    after = fusewright.stats()
    assert not compiles or after.kernel_launches + after.fallback_calls > before.kernel_launches + before.fallback_calls


def steps_of(function, *args):
    """A call's result, kernel launches and fallback calls. It must not warn."""
    before = fusewright.stats()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FusewrightWarning)
        result = function(*args)
    after = fusewright.stats()
    return result, after.kernel_launches - before.kernel_launches, after.fallback_calls - before.fallback_calls
