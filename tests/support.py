"""Helpers that the tests share."""

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import fusewright
from fusewright.frontend.recorder import Recorder
from fusewright.ir import interpreter
from fusewright.ir.verifier import verify
from fusewright.lower.driver import lower
from fusewright.options import Options
from fusewright.runtime.compiled import Compiled


def clone_args(tree):
    """Copies with the same strides, offsets and sharing of storage."""
    storages = {}

    def clone(tensor):
        storage = tensor.untyped_storage()
        copy = storages.setdefault(storage._cdata, storage.clone())
        fresh = tensor.new_empty(0).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
        return fresh.conj() if tensor.is_conj() else fresh

    return tree_map_only(torch.Tensor, clone, tree)


def record(fn, *args, **kwargs):
    """Run `fn` on copies of its arguments. Gives the trace, the real inputs for it, and the results' structure."""
    copies = clone_args((args, kwargs))
    recorder, inputs = Recorder(), []
    for copy, original in zip(tree_leaves(copies), tree_leaves((args, kwargs)), strict=True):
        if isinstance(copy, torch.Tensor) and not recorder.knows(copy):
            recorder.add_input(copy)
            inputs.append(original)
    with torch.no_grad(), recorder:
        results, structure = tree_flatten(fn(*copies[0], **copies[1]))
    assert recorder.problem is None, recorder.problem
    recorder.trace.outputs = [recorder.describe(x) if isinstance(x, torch.Tensor) else x for x in results]
    return recorder.trace, inputs, structure


def lowered(fn, *args, **kwargs):
    graph = lower(record(fn, *args, **kwargs)[0])
    verify(graph)
    return graph


def interpret(fn, *args, **kwargs):
    """`fn(*args, **kwargs)` through lowering and the reference interpreter."""
    trace, inputs, structure = record(fn, *args, **kwargs)
    graph = lower(trace)
    verify(graph)
    return tree_unflatten(list(interpreter.interpret(graph, inputs)), structure)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def compiled_trace(fn, *args, options=None):
    """`fn` compiled from a recording, with no door around it. Gives the Compiled, and a function that runs it."""
    trace, inputs, structure = record(fn, *args)
    compiled = Compiled(trace, Options.parse(None, options))
    return compiled, lambda: tree_unflatten(list(compiled.run(*inputs)), structure)


def schedulers_of(compiled):
    """The scheduler of each launch of a program with static sizes."""
    runs = [
        run for runner in getattr(compiled, "latest", compiled).runners for run in runner.schedules((), frozenset())
    ]
    return [launch.scheduler for run in runs for schedule in run for launch in schedule.launches]


def assert_same(got, want, exact=False, **tolerance):
    """Values, dtypes, sizes and strides."""
    tolerance = {"rtol": 0, "atol": 0} if exact else tolerance
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)
    for ours, theirs in zip(tensors(got), tensors(want), strict=True):
        steps = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        assert not ours.numel() or all(a == b for size, a, b in steps if size > 1), (ours.stride(), theirs.stride())


def assert_matches_eager(fn, *args, kernels=None, fallbacks=0, schedulers=None, exact=False, **tolerance):
    """Compile and run `fn`. Its results and its arguments must end up as eager's do, with this many steps run."""
    eager_args = clone_args(args)
    with torch.no_grad():
        want = fn(*eager_args)
    compiled, run = compiled_trace(fn, *args)
    before = fusewright.stats()
    got = run()
    after = fusewright.stats()
    assert_same((got, tensors(args)), (want, tensors(eager_args)), exact, **tolerance)
    launches = after.kernel_launches - before.kernel_launches
    assert launches > 0 if kernels is None else launches == kernels, schedulers_of(compiled)
    assert fallbacks is None or after.fallback_calls - before.fallback_calls == fallbacks
    assert schedulers is None or schedulers_of(compiled) == schedulers, schedulers_of(compiled)
    return got
