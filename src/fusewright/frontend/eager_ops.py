"""Makes a run on fake tensors call the ops that eager calls.

Tracing with symbolic sizes or with gradients needs PyTorch's Python dispatcher. That replaces some ops by Python
functions before a dispatch mode can see them, and several of those functions compute something else: interpolation
reads other pixels, and a dropout that is turned off returns a copy rather than its argument.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusewright import compat
from fusewright.compat import dispatch
from fusewright.ir.graph import leaves

aten: Any = torch.ops.aten

RESAMPLING = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
""".split()  # noqa: SIM905
# The C++ code of these ops or of their gradients needs concrete sizes. Their Python functions give the same values.
_NEED_CONCRETE_SIZES = (aten.multi_margin_loss.default, aten.multilabel_margin_loss_forward.default)


class EagerOps(TorchFunctionMode):
    """Within this context, ops reach dispatch modes as they do in eager, even under the Python dispatcher."""

    _registered = False
    _lock = threading.Lock()

    def __init__(self) -> None:
        super().__init__()
        with self._lock:
            if not EagerOps._registered:
                dispatch.intercept(definitions())
                EagerOps._registered = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, compat.HigherOrderOperator):  # it has no kernel for the key that intercepts
            return func(*args, **(kwargs or {}))
        with dispatch.intercepting():
            return func(*args, **(kwargs or {}))


def definitions() -> dict[Any, Callable[..., Any]]:
    resampling = [getattr(aten, name) for name in RESAMPLING]
    kept = [*(packet.default for packet in resampling), aten.hardshrink.default, aten.softshrink.default]
    return {
        **{op: partial(_kept, op) for op in kept},
        **{op: partial(_kept_if_concrete, op) for op in _NEED_CONCRETE_SIZES},
        **{packet.vec: partial(_resample, packet) for packet in resampling},
        aten.dropout.default: _dropout,
        aten.one_hot.default: _one_hot,
    }


def _sizes(tree: Any) -> list[Any]:
    return [size for x in leaves(tree) for size in (x.shape if isinstance(x, Tensor) else [x])]


class _PastAutograd(compat.DispatchMode):
    """Turns the Python dispatcher on again where it can no longer replace an op. Fake kernels need it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.python_dispatcher():
            return op(*args, **(kwargs or {}))


def _kept(op: Any, *args: Any, **kwargs: Any) -> Any:
    with dispatch.without_python_dispatcher(), _PastAutograd():
        return dispatch.pass_on(op, *args, **kwargs)


def _kept_if_concrete(op: Any, *args: Any, **kwargs: Any) -> Any:
    is_symbolic = any(isinstance(size, torch.SymInt) for size in _sizes((args, kwargs)))
    return (dispatch.pass_on if is_symbolic else _kept)(op, *args, **kwargs)


def _resample(packet: Any, x: Tensor, sizes: Sequence[Any] | None, *rest: Any) -> Tensor:
    """What `interpolate` calls. The C++ code does the same, but only for concrete sizes."""
    *corners, scales = rest
    if (sizes is None) == (scales is None) or len(scales if sizes is None else sizes) != x.ndim - 2:
        raise RuntimeError("Interpolation takes either a size or a scale factor for each spatial dimension.")
    if sizes is None:
        pairs = zip(x.shape[2:], scales, strict=True)
        sizes = [size * int(scale) if scale.is_integer() else torch.sym_int(size * scale) for size, scale in pairs]
    return packet.default(x, sizes, *corners, *(scales or ()))


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if 0 <= p <= 1 and (p == 0 or not train):
        return x
    depends_on_data = any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in x.shape)
    # The CPU's C++ code draws the same mask, but as floats, which the backward pass would have to keep.
    if (x.requires_grad and 0 < p < 1) or depends_on_data or dispatch.is_wrapper(x):
        return dispatch.pass_on(aten.dropout.default, x, p, train)
    return compat.decompose(aten.dropout.default, (x, p, train), {})


def _one_hot(x: Tensor, count: Any = -1) -> Tensor:
    """On fake tensors PyTorch only compares, so a class out of range would give a row of zeros where eager raises."""
    # A subclass, such as a distributed tensor, may not mix with the plain `classes`.
    if (isinstance(count, int) and count < 1) or x.dtype != torch.int64 or dispatch.is_wrapper(x):
        return dispatch.pass_on(aten.one_hot.default, x, count)
    classes = torch.arange(count, device=x.device)
    return (classes.gather(0, x.reshape(-1)).view(*x.shape, 1) == classes).long()
