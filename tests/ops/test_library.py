"""The ops as PyTorch and the two doors see them."""

import pytest
import torch

import fusewright
from fusewright import ops
from tests.ops import references, samples
from tests.ops.references import DTYPES, assert_agrees
from tests.support import clone_args, compiled_trace, schedulers_of, tensors

ROPE = "apply_rope_with_cos_sin_cache_inplace"

pytestmark = pytest.mark.filterwarnings("error::fusewright.FusewrightWarning")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ops.__all__)
def test_opcheck(device, name, dtype):
    args = [x.nan_to_num() if torch.is_tensor(x) else x for x in getattr(samples, name)(device, dtype)]
    # Tracing is the slow part, and does not depend on the dtype.
    only = {} if dtype == torch.float32 else {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(getattr(ops, name).default, args, **only)


def _spoiled(x):
    yield x[..., None]
    yield x.double()
    yield x.to("meta")


@pytest.mark.parametrize("name", ops.__all__)
def test_a_wrong_argument_is_named_before_anything_is_written(device, name):
    op = getattr(ops, name).default
    case = {"masks_rows": True, "target": 333} if name == "logits_bitmask" else {}
    args = getattr(samples, name)(device, torch.float32, **case)
    before = clone_args(args)
    for at, (parameter, x) in enumerate(zip(op._schema.arguments, args, strict=False)):
        for wrong in _spoiled(x) if torch.is_tensor(x) else ():
            # Which of two tensors that should be alike is wrong, nobody can tell.
            named = "residual" if parameter.name == "input" and wrong.ndim != x.ndim else parameter.name
            with pytest.raises((TypeError, ValueError), match=rf"{name}: .*\b{named}\b"):
                op(*args[:at], wrong, *args[at + 1 :])
    torch.testing.assert_close(tensors(args), tensors(before), rtol=0, atol=0, equal_nan=True)


def test_tensors_that_cannot_be_served():
    x, residual, *rest = samples.fused_add_rmsnorm("cpu", torch.float32)
    with pytest.raises(ValueError, match="residual is written"):
        ops.fused_add_rmsnorm(x, residual[:1].expand_as(x), *rest)
    with pytest.raises(ValueError, match="input needs a gradient"):
        ops.fused_add_rmsnorm(x.requires_grad_() * 2, residual, *rest)
    q, *rest = samples.attention_inplace("cpu", torch.float32)
    with pytest.raises(ValueError, match="last dimension of q must be contiguous"):
        ops.attention_inplace(q.mT.contiguous().mT, *rest)


@pytest.mark.parametrize("door", ["jit", "compile", "dynamic"])
@pytest.mark.parametrize("name", ops.__all__)
def test_through_a_door(device, fresh_dynamo, name, door):
    def call(*given):
        getattr(ops, name)(*given)

    def sample():
        # Dynamo leaves a graph to PyTorch if a written argument overlaps another.
        args = getattr(samples, name)(device, torch.float32)
        return [x.contiguous() if torch.is_tensor(x) else x for x in args]

    dynamic = door == "dynamic"
    run = (
        fusewright.jit(call, strict=True)
        if door == "jit"
        else torch.compile(call, backend="fusewright", dynamic=dynamic)
    )
    with torch.no_grad():
        for _ in range(3):
            before = fusewright.stats().fallback_calls
            assert_agrees(name, *sample(), run=run)
    assert fusewright.stats().fallback_calls - before == 0


def _norm_between(module, x, residual, weight):
    y = x.tanh()
    module.fused_add_rmsnorm(y, residual, weight, 1e-6)
    return y * 2


def _mask_between(module, x, bitmask):
    y = x / 0.7
    module.logits_bitmask(y, bitmask)
    return y.softmax(-1)


def _rope_of_slices(module, qkv, positions, cache):
    getattr(module, ROPE)(positions + 1, qkv[:, :128], qkv[:, 128:192], 32, cache.cos())


def _rope_of_distant_slices(module, qkv, positions, cache):
    getattr(module, ROPE)(positions, qkv[:, :128], qkv[:, 192:], 32, cache, False)


def _rope_between(module, q, k, positions, cache):
    q, k = q * 2, k.sin()
    getattr(module, ROPE)(positions, q, k, 32, cache)
    return q + 1, k + 1


def _norm_rope_between(module, qkv, positions, weight):
    qkv = qkv * 2
    module.fused_qk_norm_rope(qkv, 4, 2, 2, 32, 1e-6, weight + 1, weight, 1e4, True, positions)
    return qkv + 1


def _norm_within_one_tensor(module, x):
    module.fused_add_rmsnorm(x[:2], x[2:4], x[4], 1e-6)


@pytest.mark.parametrize(
    ("fn", "shapes", "kernels"),
    [
        (_norm_between, [(5, 96), (5, 96), (96,)], 1),
        (_mask_between, [(3, 128), [3, 4]], 1),
        (_rope_of_slices, [(5, 256), [5], (41, 32)], 2),
        (_rope_of_distant_slices, [(5, 256), [5], (40, 16)], None),
        (_rope_between, [(5, 128), (5, 64), [5], (40, 32)], 2),
        (_norm_rope_between, [(5, 256), [5], (32,)], 1),
        (_norm_within_one_tensor, [(5, 96)], None),
    ],
)
def test_fuses_with_neighbours(target, fn, shapes, kernels):
    """A shape in a list is that of a tensor of integers."""
    args = [(torch.randn(s) if type(s) is tuple else torch.randint(40, s).int()).to(target) for s in shapes]
    expected = clone_args(args)
    compiled, run = compiled_trace(lambda *given: fn(ops, *given), *args)
    before = fusewright.stats().fallback_calls
    torch.testing.assert_close((run(), args), (fn(references, *expected), expected), rtol=2e-5, atol=2e-5)
    assert fusewright.stats().fallback_calls == before
    assert kernels is None or len(schedulers_of(compiled)) <= kernels
