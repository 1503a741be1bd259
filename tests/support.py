"""Helpers that the tests share."""

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from fusewright.frontend.recorder import Recorder
from fusewright.ir import interpreter
from fusewright.ir.verifier import verify
from fusewright.lower.driver import lower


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


class GeneratesEverything:
    def multiplies(self, a, b):
        return True

    def attends(self, q, k, v):
        return True


def lowered(fn, *args, **kwargs):
    graph = lower(record(fn, *args, **kwargs)[0], lambda device: GeneratesEverything())
    verify(graph)
    return graph


def interpret(fn, *args, **kwargs):
    """`fn(*args, **kwargs)` through lowering and the reference interpreter."""
    trace, inputs, structure = record(fn, *args, **kwargs)
    graph = lower(trace, lambda device: GeneratesEverything())
    verify(graph)
    return tree_unflatten(list(interpreter.interpret(graph, inputs)), structure)
