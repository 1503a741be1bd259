"""An eager call of an op that has a lowering rule runs the program of that one call, for any number of tokens."""

from collections.abc import Callable, Container
from functools import lru_cache
from typing import Any

import torch

from fusewright.devices.protocol import Device
from fusewright.errors import Unsupported
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Shape, Size, symbol
from fusewright.lower.trace import Call, TensorRef, Trace
from fusewright.options import Options
from fusewright.program.program import CallStep

# Fusion plans for this many tokens. With few, the host's time hides whatever it chooses.
TYPICAL_TOKENS, TYPICAL_SEQUENCES = 1 << 14, 64
MAX_PROGRAMS, MAX_TOKEN_COUNTS = 256, 1024
# Positions among the arguments of both kinds of paged attention.
_TABLE, _LENGTHS, _STARTS = 5, 6, 7


def bind(batched: Container[int], op: Any, device: Device, *args: Any) -> Callable[..., Any]:
    """The arguments at the positions `batched` lead with the tokens' dimensions, and the first argument is one."""
    leading = max(args[0].ndim - 1, op is not torch.ops.fusewright.fused_add_rmsnorm.default)
    if 0 in args[0].shape[:leading]:
        return lambda *tensors: None
    described = [
        TensorRef(at, _layout(x, leading * (at in batched)), x.dtype, x.device) if isinstance(x, torch.Tensor) else x
        for at, x in enumerate(args)
    ]
    return _program(op, device, False, *described).run


def bind_paged(batched: Container[int], op: Any, device: Device, *args: Any) -> Callable[..., Any]:
    """For any tokens, sequences and pages. The caches come before the table, the lengths and the starts."""
    if args[0].numel() == 0 or args[_LENGTHS].numel() == 0:
        return lambda *tensors: None
    tokens, sequences = symbol("tokens", 1, TYPICAL_TOKENS), symbol("sequences", 1, TYPICAL_SEQUENCES)
    width, pages = (symbol(name, 1, 64) if n else 0 for name, n in zip(("width", "pages"), _room(args), strict=True))
    leading: dict[int, Shape] = {_TABLE: (sequences, width), _LENGTHS: (sequences,), _STARTS: (sequences + 1,)}

    def describe(at: int, x: torch.Tensor) -> TensorRef:
        first = leading.get(at, (tokens,) if at in batched else (pages,) if at < _TABLE else ())
        strides = (symbol("table_step", 0, 64), x.stride(1)) if at == _TABLE else x.stride()
        return TensorRef(at, Layout((*first, *x.shape[len(first) :]), tuple(strides)), x.dtype, x.device)

    described = [describe(at, x) if isinstance(x, torch.Tensor) else x for at, x in enumerate(args)]
    return _program(op, device, True, *described).run


def _room(args: tuple[Any, ...]) -> tuple[int, int]:
    """How many pages a row of the table has, and how many the cache."""
    return args[_TABLE].shape[1], len(args[_TABLE - 1])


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
def _program(op: Any, device: Device, is_paged: bool, *args: Any) -> Any:
    from fusewright.runtime.compiled import Compiled  # the whole compiler, which `import fusewright` must not load

    keywords = {"any_batch": True} if is_paged else {}
    trace = Trace([x for x in args if isinstance(x, TensorRef)], [Call(op, args, keywords, (None,), "")])
    compiled = Compiled(trace, Options(cuda_graphs=False, signature_cache_size=MAX_TOKEN_COUNTS))
    for step in (step for stage in compiled.program.stages for step in stage.steps):
        if isinstance(step, CallStep) and step.fallback.op is op:  # running it would come back here
            raise Unsupported(f"{op} has no kernel for {step.device}: {step.fallback.reason}.")
    return compiled
