"""Samples from PyTorch's operator database, and a check of any way of running them against eager."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewright import compat
from tests.support import clone_args, tensors

# Importing the database forbids setting `torch.backends` flags, for the whole process.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)

EXCLUDED = {
    **dict.fromkeys(["sparse.mm", "sparse.sampled_addmm", "to_sparse"], "sparse tensors are not recorded"),
    **{
        op.name: "it compiles CUDA source of its own, and is no ATen op"
        for op in op_db
        if op.name.startswith("jiterator")
    },
    **dict.fromkeys(["resize_", "resize_as_"], "ops that change a tensor's memory are not recorded"),
}
# In place these change the argument's layout, not its memory. That is a door's business, and no graph's.
RESHAPING = {"as_strided", "squeeze", "t", "transpose", "unsqueeze"}
# The database's random ops seed themselves with this.
SEED = 42
# Only the sizes, strides and dtypes of their results mean anything.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str


def operators(device="cpu"):
    return [op for op in op_db if op.name not in EXCLUDED and set(DTYPES) & op.supported_dtypes(device)]


def cases(op, dtype, limit=None, device="cpu"):
    """Each sample as it is, with non-contiguous inputs, and in place; or a seeded choice of `limit` of those."""
    _seed()
    # `op.sample_inputs` searches the stack for a running test, which takes longer than all the rest.
    samples = list(op.sample_inputs_func(op, device, dtype, False))
    choices = [(number, form) for number in range(len(samples)) for form in ("plain", "non-contiguous")]
    if op.inplace_variant and op.name not in RESHAPING:
        choices += [(number, "in place") for number, sample in enumerate(samples) if not sample.broadcasts_input]
    if limit is not None:
        choices = random.Random(f"{op.full_name} {dtype}").sample(choices, min(limit, len(choices)))
    for number, form in choices:
        sample = samples[number].noncontiguous() if form == "non-contiguous" else samples[number]
        function = op.inplace_variant if form == "in place" else op.op
        yield Case(op.name, function, (sample.input, *sample.args), sample.kwargs, f"sample {number}, {form}")


class _AnyMode(compat.DispatchMode):
    """Autograd has other formulas for when a mode is watching. This makes eager use them too."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def gradient_cases(op, dtype, limit=6, device="cpu"):
    """A seeded choice of samples, with the backward pass. It reaches the backward ops, which have no entries.

    Sparse gradients are left out, since sparse tensors are not recorded.
    """

    def with_gradient(x, *args, **kwargs):
        with torch.enable_grad(), _AnyMode():
            leaf = x.detach().requires_grad_()
            return _gradient(op.op(leaf, *args, **kwargs), leaf)

    return (case._replace(function=with_gradient) for case in _differentiable_cases(op, dtype, limit, device))


def training_cases(op, dtype, limit):
    """Like `gradient_cases`, but they give the results too, and `wrap` says how to run the forward pass."""

    @torch.enable_grad()
    def with_gradient(x, *args, wrap=None, **kwargs):
        leaf = x.detach().requires_grad_()
        with nullcontext() if wrap else _AnyMode():
            results = wrap(lambda: op.op(leaf, *args, **kwargs))() if wrap else op.op(leaf, *args, **kwargs)
            gradients = _gradient(results, leaf)
        # Autograd promises nothing about the strides of a gradient.
        return results, [gradient.contiguous() for gradient in gradients]

    found = islice(_differentiable_cases(op, dtype, 4 * limit, "cpu"), limit)
    return (case._replace(function=with_gradient) for case in found)


def _differentiable_cases(op, dtype, limit, device):
    for case in cases(op, dtype, limit, device) if op.supports_autograd and dtype.is_floating_point else ():
        if case.function is op.op and isinstance(case.args[0], torch.Tensor) and not case.kwargs.get("sparse"):
            yield case


def _gradient(results, leaf):
    roots = [y for y in tensors(results) if y.requires_grad]
    weights = [torch.arange(y.numel(), device=y.device).view(y.shape).remainder(7).sub(3).to(y) for y in roots]
    return torch.autograd.grad(roots, leaf, weights)


def with_channels_last(case):
    """The case with the second dimension of each contiguous operand as the fastest, or with a matrix transposed."""

    def moved(x):
        if x.ndim < 2 or x.layout != torch.strided or not x.is_contiguous():
            return x
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x.t().contiguous().t()

    args, kwargs = tree_map_only(torch.Tensor, moved, (case.args, case.kwargs))
    return case._replace(args=args, kwargs=kwargs, label=f"{case.label}, channels last")


def _outcome(run, function, args, kwargs):
    """The results, followed by the arguments as the call left them."""
    args, kwargs = clone_args((args, kwargs))

    def reseeding(*args, **kwargs):
        """A run that follows a recording then draws the same random numbers."""
        result = function(*args, **kwargs)
        _seed()
        return result

    _seed()
    return tree_leaves((run(reseeding, *args, **kwargs), args))


def _seed():
    """`torch.manual_seed` is slow where there is no GPU: it keeps a traceback for later."""
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(SEED)


def _eager(function, /, *args, **kwargs):
    return function(*args, **kwargs)


def _in_double(case):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (case.args, case.kwargs)
    )
    return _outcome(_eager, case.function, args, kwargs)


def _error(x, exact):
    return (x.double() - exact).nan_to_num(0, 0, 0).abs().max()


def check(run, case):
    """Compare `run(function, *args, **kwargs)` with eager. False if eager itself rejects the case."""
    try:
        expected = _outcome(_eager, case.function, case.args, case.kwargs)
    except (RuntimeError, TypeError, ValueError):
        return False
    actual = _outcome(run, case.function, case.args, case.kwargs)
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or theirs != theirs, case.label
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case.label
        strides = zip(theirs.shape, ours.stride(), theirs.stride(), strict=True)
        assert theirs.numel() == 0 or all(size == 1 or a == b for size, a, b in strides), case.label
        if case.name in UNINITIALISED:
            continue
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda text: f"{case.label}: {text}")
        except AssertionError:
            # Sums in another order differ by more than a rounding. They must be about as near the truth as eager's.
            if not theirs.is_floating_point() or not torch.equal(ours.isfinite(), theirs.isfinite()):
                raise
            exact = _in_double(case)[position]
            if _error(ours, exact) > 2 * _error(theirs, exact):
                raise
    return True
