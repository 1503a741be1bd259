"""An eager call of an op that has a lowering rule runs the program of that one call, for any number of tokens."""

from collections.abc import Callable, Container
from functools import lru_cache
from typing import Any

import torch

from fusewright.devices.protocol import Device
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size, symbol
from fusewright.lower.trace import Call, TensorRef, Trace
from fusewright.options import Options

# Fusion plans for this many tokens. With few, the host's time hides whatever it chooses.
TYPICAL_TOKENS = 1 << 14
MAX_PROGRAMS, MAX_TOKEN_COUNTS = 256, 1024


def bind(batched: Container[int], op: Any, device: Device, *args: Any) -> Callable[..., Any]:
    """The arguments at the positions `batched` lead with the tokens' dimensions, and the first argument is one."""
    leading = max(args[0].ndim - 1, op is not torch.ops.fusewright.fused_add_rmsnorm.default)
    if 0 in args[0].shape[:leading]:
        return lambda *tensors: None
    described = [
        TensorRef(at, _layout(x, leading * (at in batched)), x.dtype, x.device) if isinstance(x, torch.Tensor) else x
        for at, x in enumerate(args)
    ]
    return _program(op, device, *described).run


def _layout(x: torch.Tensor, leading: int) -> Layout:
    """With a symbol for each of the `leading` sizes, also where a stride follows from it."""
    sizes: list[Size] = [symbol(f"tokens{dim}", 1, 2 if dim else TYPICAL_TOKENS) for dim in range(leading)]
    sizes += x.shape[leading:]
    strides: list[Size] = list(x.stride())
    for dim in reversed(range(leading - 1)):
        if x.stride(dim) == x.stride(dim + 1) * x.shape[dim + 1]:
            strides[dim] = strides[dim + 1] * sizes[dim + 1]
    return Layout(tuple(sizes), tuple(strides))


@lru_cache(MAX_PROGRAMS)
def _program(op: Any, device: Device, *args: Any) -> Any:
    from fusewright.runtime.compiled import Compiled  # the whole compiler, which `import fusewright` must not load

    trace = Trace([x for x in args if isinstance(x, TensorRef)], [Call(op, args, {}, (None,), "")])
    return Compiled(trace, Options(cuda_graphs=False, signature_cache_size=MAX_TOKEN_COUNTS))
