"""Every private PyTorch name that Fusewright uses. Names from slow-to-import modules are fetched on demand."""

from typing import Any

import torch
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef as StorageWeakRef
from torch.utils import _pytree as pytree  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C
_guards = _C._dynamo.guards

# (tensor, sizes, strides, offset from the tensor's own) -> a tensor on the same memory, unknown to autograd
reinterpret = _guards._reinterpret_tensor
# (sizes, strides, dtype) -> a new tensor on the current device, without the dispatcher
EMPTY_STRIDED = {"cpu": _guards._empty_strided_cpu, "cuda": _guards._empty_strided_cuda}
increment_versions = _C._increment_version
is_any_autocast_enabled = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast
without_autograd = _C._AutoDispatchBelowADInplaceOrView
without_torch_function = _C.DisableTorchFunction
without_modes = _disable_current_modes
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first op does not import Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def schema(op: OpOverload) -> Any:
    return op._schema


def direct_call(op: OpOverload) -> Any:
    """The op's entry in the dispatcher, without the Python wrapper."""
    return op._op


def is_composite(op: OpOverload) -> bool:
    return _C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def with_lazy_bits(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    _C._set_conj(tensor, conj)
    _C._set_neg(tensor, neg)
    return tensor


def decompose(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run a composite op's C++ definition, as eager does. `op.decompose` would prefer a Python one."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def is_subclass(tensor: torch.Tensor) -> bool:
    """Whether the tensor's class has its own say in dispatch. Fake tensors stand for plain ones."""
    kind = type(tensor)
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not isinstance(tensor, FakeTensor)
