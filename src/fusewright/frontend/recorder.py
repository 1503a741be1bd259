"""A dispatch mode that turns a run, on real or fake tensors, into a Trace."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from fusewright import compat
from fusewright.devices import plugin_for
from fusewright.errors import Unsupported
from fusewright.frontend.foreach import unrolled
from fusewright.ir.graph import leaves, map_leaves
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import INTEGERS
from fusewright.lower.schema import changes_layout_only
from fusewright.lower.trace import Call, TensorRef, Trace

aten: Any = torch.ops.aten
LIBRARY_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
# These move a tensor to other memory, or expose memory that no layout describes.
_REBINDING = {aten.set_, aten.resize_, aten.resize_as_}


@cache
def _is_library(file: str | None) -> bool:
    return str(file).startswith(LIBRARY_FOLDERS)


def caller_line() -> str:
    """The innermost line of the running code that is neither PyTorch's nor ours."""
    frame = sys._getframe(1)
    # Each read of `f_code` is an audit event, and some common packages install a hook that makes those slow.
    while _is_library(frame.f_globals.get("__file__")) and (outer := frame.f_back):
        frame = outer
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@cache
def _is_composite(op: Any) -> bool:
    return compat.is_composite(op)


def _as_strided_copy(x: torch.Tensor, *window: Any, **named: Any) -> torch.Tensor:
    return x.as_strided(*window, **named).clone(memory_format=torch.contiguous_format)


def _as_strided_scatter(x: torch.Tensor, source: torch.Tensor, *window: Any, **named: Any) -> torch.Tensor:
    def end(view: torch.Tensor) -> Any:
        return (
            view.storage_offset() + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True)) + 1
        )

    if x.numel() == 0 or any(step == 0 and n > 1 for n, step in zip(x.shape, x.stride(), strict=True)):
        result = x.clone()
    else:  # the copy has the strides and the offset of `x`
        memory = x.as_strided([torch.sym_max(end(x), end(x.as_strided(*window, **named)))], [1], 0).clone()
        result = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    result.as_strided(*window, **named).copy_(source)
    return result


# These count from the start of a storage. As fallbacks they would count from the start of an arena.
_BY_OFFSET: dict[Any, Callable[..., torch.Tensor]] = {
    aten.as_strided_copy.default: _as_strided_copy,
    aten.as_strided_scatter.default: _as_strided_scatter,
}


def _has_elements(x: torch.Tensor) -> bool:
    """False if that depends on data."""
    count: Any = x.numel()
    return (isinstance(count, int) or count.node.has_hint()) and bool(count > 0)


def _are_countable(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0) -> bool:
    fits = weights is None or (weights.shape == x.shape and weights.dtype in (torch.float32, torch.float64))
    return fits and x.ndim == 1 and x.dtype in INTEGERS and _has_elements(x) and minlength >= 0


def _bincount(x: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0) -> torch.Tensor:
    """Only the length of the result has to reach the host. The counting is then work like any other."""
    bins = x.long()
    length: Any = torch.where(bins.amin() < 0, -1, (bins.amax() + 1).clamp(min=minlength)).item()
    compat.require(length >= max(minlength, 1), lambda: "bincount only supports 1-d non-negative integral inputs.")
    terms = torch.ones_like(bins) if weights is None else weights
    return terms.new_zeros(length).index_add_(0, bins, terms)


class Recorder(compat.DispatchMode):
    """Runs every op, and keeps no tensor alive. What cannot be recorded sets `problem`, and the run goes on."""

    def __init__(self, locate: Callable[[], str] = caller_line) -> None:
        super().__init__()
        self.trace = Trace()
        self.problem: str | None = None
        # Input storages addressed by an absolute offset: the trace holds only for the present `storage_offset()`.
        self.absolute: set[int] = set()
        self._locate = locate
        # By identity: the number, the origin in bytes, and a weak reference that keeps the identity from being reused.
        self._storages: dict[int, tuple[int, Any, compat.StorageWeakRef]] = {}

    def add_input(self, tensor: torch.Tensor, static: bool = False) -> TensorRef:
        """Make a tensor on a storage not seen before the trace's next input."""
        ref = self.describe(tensor, fresh=True)
        self.trace.inputs.append(ref)
        if static:
            self.trace.static.add(ref.storage)
        return ref

    def knows(self, tensor: torch.Tensor) -> bool:
        return compat.storage_identity(tensor) in self._storages

    def capture(self, tensor: torch.Tensor) -> None:
        """An op reads a tensor that is no input and that no op made. Here it becomes a constant."""
        self.trace.constants[self.describe(tensor, fresh=True).storage] = tensor

    def require_plain(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or compat.is_subclass(tensor):
            raise Unsupported(f"it uses a tensor that is not a plain strided one ({type(tensor).__name__})")

    def describe(self, tensor: torch.Tensor, fresh: bool = False) -> TensorRef:
        self.require_plain(tensor)
        key, width = compat.storage_identity(tensor), tensor.element_size()
        start = tensor.storage_offset() * width
        if key not in self._storages:
            if fresh:
                if not isinstance(start, int) or (start and start % plugin_for(tensor.device).alignment):
                    self.trace.misaligned.add(len(self._storages))
                self._storages[key] = (len(self._storages), start, compat.StorageWeakRef(tensor.untyped_storage()))
            else:
                self.capture(tensor)
        storage, origin, _ = self._storages[key]
        if isinstance(start - origin, int) and (start - origin) % width:
            raise Unsupported("it views one storage in two dtypes at offsets that do not line up")
        layout = Layout(tuple(tensor.shape), tensor.stride(), (start - origin) // width)
        return TensorRef(storage, layout, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.problem or op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if _is_composite(op):
            with self:
                return compat.decompose(op, args, kwargs)
        if definition := _BY_OFFSET.get(op) or unrolled(op):
            with self:
                return definition(*args, **kwargs)
        if op is aten.bincount.default and _are_countable(*args, **kwargs):
            with self:
                return _bincount(*args, **kwargs)
        if op is aten.lift_fresh.default:
            return self._lift(args[0])
        try:
            operands, keywords = map_leaves(self._describe_leaf, (tuple(args), kwargs))
        except Unsupported as error:
            self.problem = f"{error} ({self._locate()})"
        result = self.execute(op, args, kwargs)
        if not self.problem:
            try:
                self.record(op, operands, keywords, result)
            except Unsupported as error:
                self.problem = f"{error} ({self._locate()})"
        return result

    def execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        known = len(self._storages)
        results = tuple(self.describe(x, fresh=True) if isinstance(x, torch.Tensor) else x for x in leaves(result))
        if op.overloadpacket in _REBINDING and not (
            results[0] == args[0] or args[0].layout.numel == 0 == results[0].layout.numel
        ):
            raise Unsupported(f"{op} changes a tensor's memory")
        if op.overloadpacket in (aten.as_strided, aten.as_strided_) and len(args) + len(kwargs) > 3:
            self.absolute.add(args[0].storage)
        is_view = len(self._storages) == known and changes_layout_only(op)
        if self.binds_sizes(results) or not is_view:
            self.trace.calls.append(Call(op, args, kwargs, results, self._locate()))

    def binds_sizes(self, results: tuple[Any, ...]) -> bool:
        """Whether these are the first results to have some size that depends on data."""
        return False

    def _describe_leaf(self, leaf: Any) -> Any:
        return self.describe(leaf) if isinstance(leaf, torch.Tensor) else leaf

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        """`torch.tensor(...)` makes a new tensor on each run, which the program may write to or return."""
        if not self.knows(tensor):
            with compat.without_modes():
                constant = tensor.clone()
            ref = self.describe(constant, fresh=True)
            self.trace.constants[ref.storage] = constant
            result = aten.lift_fresh.default(tensor)
            self.record(aten.clone.default, (ref,), {}, result)
            return result
        return aten.lift_fresh.default(tensor)
