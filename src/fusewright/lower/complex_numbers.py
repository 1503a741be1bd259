"""The complex ops that rotations are written with, such as some models' RoPE. They become work on pairs of floats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.ir.build import Value, concat, elementwise
from fusewright.ir.graph import map_leaves
from fusewright.ir.layout import Layout
from fusewright.lower.registry import aten
from fusewright.lower.rules.promotion import cast
from fusewright.lower.trace import Call, TensorRef

_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


class _Complex(NamedTuple):
    real: Value
    imag: Value


def _times(a: _Complex, b: _Complex) -> _Complex:
    """As in eager, a real factor has an imaginary part of 0, whose product with an infinity is NaN."""
    return _Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _polar(length: _Complex, angle: _Complex) -> _Complex:
    return _Complex(*(length.real * elementwise(op, angle.real) for op in ("cos", "sin")))


_DEFINITIONS: dict[Any, Callable[..., _Complex]] = {
    aten.mul.Tensor: _times,
    aten.mul.Scalar: _times,
    aten.polar.default: _polar,
    aten.complex.default: lambda real, imag: _Complex(real.real, imag.real),
    aten.clone.default: lambda z: z,  # which is how a lazy `conj` is carried out
}


def is_defined(call: Call) -> bool:
    return call.op in _DEFINITIONS and call.results[0].dtype in _PARTS


def on_pairs(call: Call) -> tuple[Call, Callable[..., Value]]:
    """The call with a last dimension of two floats in place of each complex number, and the rule for that."""
    (result,) = call.results
    if result.conj:
        raise Unsupported("a lazily conjugated result")
    dtype = _PARTS[result.dtype]

    def parts(given: Any, x: Any) -> _Complex:
        x = cast(x, dtype, result.device)
        if not _is_complex(given):
            return _Complex(x, cast(0, dtype, result.device))
        real, imag = (x.narrow(x.ndim - 1, side, 1).squeeze([-1]) for side in range(2))
        return _Complex(real, -imag if given.conj else imag)

    def rule(*operands: Any) -> Value:
        made = _DEFINITIONS[call.op](*map(parts, call.args, operands))
        return concat([part.expand(result.layout.sizes).unsqueeze(-1) for part in made], -1)

    return call._replace(args=map_leaves(_as_pairs, call.args), kwargs={}, results=(_as_pairs(result),)), rule


def _is_complex(leaf: Any) -> bool:
    return type(leaf) is TensorRef and leaf.dtype in _PARTS


def _as_pairs(leaf: Any) -> Any:
    if not _is_complex(leaf):
        return leaf
    sizes, strides, offset = leaf.layout
    layout = Layout((*sizes, 2), (*(2 * stride for stride in strides), 1), 2 * offset)
    return leaf._replace(layout=layout, dtype=_PARTS[leaf.dtype], conj=False)
