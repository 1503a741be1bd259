"""The private names behind higher-order ops: those that take functions, and the one that starts a Triton kernel."""

import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module
from itertools import dropwhile, takewhile
from types import FrameType
from typing import Any

import torch

_C: Any = torch._C
_set_frame_count = getattr(_C._dynamo.eval_frame, "set_fullgraph_compiled_frame_count", None)  # not in PyTorch 2.11


class StepOp:
    """Stands in a trace as an op does. Its first argument does the work, and its second lists what that writes."""

    namespace, tags, is_view = "higher_order", (), False

    def __init__(self, name: str) -> None:
        self.overloadpacket, self.__name__ = self, name
        self._schema = _C.parse_schema(f"{self.name()}(Any function, Tensor(a!)[] written, Any[] operands) -> Any[]")
        self._op = self.__call__

    def __call__(self, function: Callable[..., Any], written: Any, operands: Any) -> Any:
        return function(*operands)

    def name(self) -> str:
        return f"{self.namespace}::{self.__name__}"

    def __repr__(self) -> str:
        return f"{self.namespace}.{self.__name__}"


step_op = cache(StepOp)
# The op with which the score function of `flex_attention` gives the gradient of a tensor that it indexes. PyTorch
# defines it only once Dynamo is imported.
ZEROS_AND_SCATTER = "flex_lib::zeros_and_scatter"


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _scan(combine: Any, first: Any, xs: Any, additional_inputs: Any) -> Any:
    scan = import_module("torch._higher_order_ops.scan")
    return scan.generic_scan(combine, first, xs, additional_inputs=additional_inputs)


def definition(op: Any) -> Callable[..., Any]:
    """What the op does on real tensors, in Python. PyTorch's own for `cond` and `scan` refuse to run under a mode."""
    own: dict[str, Callable[..., Any]] = {"cond": _cond, "scan": _scan}
    return own.get(op.name()) or op.py_kernels.get(_C.DispatchKey.CompositeExplicitAutograd, op)


def indexing_under_vmap() -> Any:
    """A context in which `x[i]` works under `vmap` for a zero-dimensional `i`, as `flex_attention` needs."""
    return import_module("torch._dynamo._trace_wrapped_higher_order_op").TransformGetItemToIndex()


def call_flex_attention(q: Any, k: Any, v: Any, score_mod: Any, mask_mod: Any, captured: Any) -> Any:
    """The result and the log-sum-exp, with a scale of 1 and no blocks. Both functions get the `captured` tensors."""
    block_mask = import_module("torch.nn.attention.flex_attention")._create_empty_block_mask(q, k).as_tuple()
    arguments: Any = (score_mod, (*block_mask[:-1], mask_mod), 1.0, {}, tuple(captured), tuple(captured))
    return torch.ops.higher_order.flex_attention(q, k, v, *arguments)[:2]


def written_by_triton(call: dict[str, Any]) -> list[str]:
    """The parameters that a kernel stores through. PyTorch reads its IR, and where that fails it names them all."""
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors

    names = ("kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata")
    return get_mutated_tensors(*(call[name] for name in names))


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith("fusewright.")


def forgive_skipped_frames() -> None:
    """Outside `torch.compile`, a higher-order op compiles a wrapper around itself, which a dispatch mode prevents.

    Dynamo would then skip that wrapper for good, which breaks every later call, and complain that it compiled nothing.
    """
    frames = _C._dynamo.eval_frame
    usual = frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    # From the op's caller up to the recording. Our own frames are hidden from Dynamo on purpose.
    for frame in takewhile(lambda frame: not _is_ours(frame), dropwhile(_is_ours, stack)):
        if frame.f_back and frame.f_back.f_code.co_name == "compile_wrapper":
            frames.set_code_exec_strategy(frame.f_code, usual)
    count_a_frame()


def count_a_frame() -> bool:
    """Whether a `fullgraph=True` call is running that has compiled nothing. It will now not complain of that."""
    # A count that is running cannot be read or set, only stopped.
    if _set_frame_count is None or (count := _set_frame_count(-1)) < 0:
        return False
    _set_frame_count(max(count, 1))
    return count == 0
