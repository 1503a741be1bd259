"""The private names behind reports: the profiler's ranges, version counters, and what Dynamo is compiling."""

import re
import sys
from types import CodeType, FrameType
from typing import Any

import torch

_C: Any = torch._C

# An attribute of `torch.autograd.profiler`, which is quicker to read than any function is to call.
PROFILER_FLAG = "_is_profiler_enabled"
# name -> a context that torch.profiler shows like an op, and to which it credits the device's work
profiler_range = _C._profiler._RecordFunctionFast


def versions_preserved(tensors: tuple[torch.Tensor, ...]) -> Any:
    """A context after which autograd does not know that these tensors were written."""
    return torch.autograd._unsafe_preserve_version_counter(tensors)


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that hold the elements of a tensor subclass."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [inner for name in tensor.__tensor_flatten__()[0] for inner in inner_tensors(getattr(tensor, name))]


def without_dynamo_wrapper(function: Any) -> Any:
    return vars(function)["_modules"].get("_orig_mod", function) if isinstance(function, torch.nn.Module) else function


def is_dynamo_wrapper(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") or without_dynamo_wrapper(function) is not function


def compiling() -> tuple[CodeType, str | None] | None:
    """The code that Dynamo is compiling, and the guard that failed if it has compiled that code before."""
    from torch._dynamo import symbolic_convert, utils

    if torch._guards.CompileContext.current_compile_id() is None or not getattr(symbolic_convert.tls, "current_tx", 0):
        return None
    reason = utils.get_metrics_context()._metrics.get("recompile_reason")
    if reason and "BACKEND_MATCH" in reason:
        reason = "it was compiled with another back end, mode or options"
    return symbolic_convert.tls.current_tx.f_code, reason and re.sub(r"^[\d/]+: ", "", reason.splitlines()[0])


def compiled_call() -> tuple[Any, FrameType | None]:
    """The function or module that was given to `torch.compile` and is now running, and the frame of its wrapper."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "compile_wrapper" and "fn" in frame.f_locals):
        frame = frame.f_back
    return frame and frame.f_locals["fn"], frame
