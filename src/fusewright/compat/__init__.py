"""Every private PyTorch name that Fusewright uses. Names from slow-to-import modules are fetched on demand."""

import gc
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
require = torch._check  # raises unless a condition holds, and lets a tracer assume it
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


# What `jit` checks on each call.

GlobalStateGuard = _guards.GlobalStateGuard  # grad mode, autocast, default dtype, tf32, determinism, thread count
dict_version = _guards.dict_version  # a number that changes whenever the dict does
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
GLOBAL_FORWARD_HOOKS = (
    torch.nn.modules.module._global_forward_pre_hooks,
    torch.nn.modules.module._global_forward_hooks,
)
# The dicts in which a module keeps what its call depends on, and the rest of what `Module.__init__` sets up.
MODULE_REGISTRIES = frozenset({"_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"})
MODULE_BUFFERS = "_buffers"
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - MODULE_REGISTRIES - {"training"}
# Functions whose C++ reads integer tensors straight from memory.
READS_INTEGERS_UNSEEN = frozenset(
    {"tensor_split", "_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu", "ctc_loss"}
)
# Ops that return a Python value which does not depend on any tensor's elements.
METADATA_OPS = frozenset({"aten::is_same_size", "aten::_fused_sdp_choice", "aten::_has_compatible_shallow_copy_type"})
# Ops whose results have data-dependent sizes, although their tags do not say so.
UNTAGGED_DYNAMIC_OPS = frozenset({"aten::_pack_padded_sequence", "aten::_unique", "aten::unique_dim_consecutive"})


def tensor_guard(tensors: Any, sizes: list[list[int | None]], strides: list[list[int | None]]) -> Any:
    """A test that its arguments are distinct tensors like these, under this thread's present dispatch state."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def class_dict(kind: type) -> dict[str, Any]:
    """The dict behind the read-only view that `vars` gives, whose version `dict_version` can read."""
    return gc.get_referents(vars(kind))[0]


def has_torch_function(kind: type[torch.Tensor]) -> bool:
    return kind is not torch.Tensor and kind.__torch_function__ is not _C._disabled_torch_function_impl


def default_device_modes() -> tuple[torch.device, ...] | None:
    """The devices of the active `torch.device` contexts, or None if some other function mode is active."""
    modes = [_C._get_function_stack_at(index) for index in range(function_mode_count())]
    if any(type(mode).__module__ != "torch.utils._device" for mode in modes):
        return None
    return tuple(mode.device for mode in modes)


def name_default_device(graph: torch.fx.Graph) -> None:
    """Dynamo 2.11 leaves a default device to a function mode, which is not active while a back end runs the graph."""
    from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as outer
    from torch.utils._device import DeviceContext, _device_constructors

    for mode in (mode for mode in reversed(outer.stack) if isinstance(mode, DeviceContext)):
        for node in graph.nodes:
            if node.op == "call_function" and node.target in _device_constructors() and not node.kwargs.get("device"):
                node.update_kwarg("device", mode.device)


def forward_ad_level() -> int:
    return torch.autograd.forward_ad._current_level


def guard_on_forward_ad_level() -> None:
    """Make Dynamo compile the present frame again when it is called at another level."""
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.source import GlobalStateSource

    if context := torch._guards.TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def is_transforming() -> bool:
    """Whether `vmap`, `grad`, forward-mode AD or the TorchScript tracer is at work."""
    return _C._are_functorch_transforms_active() or forward_ad_level() >= 0 or _C._is_tracing()


def generator_identity(generator: Any) -> int:
    return generator._cdata


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def has_static_address(tensor: torch.Tensor) -> bool:
    """Whether it was given to `mark_static_address`, as the tensors of a static cache are."""
    return hasattr(tensor, "_dynamo_static_input_type")


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def hide_from_dynamo(function: Any) -> None:
    """What `torch.compiler.disable` does, with no import of Dynamo and no cost for each call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True


# A build without CUDA has neither of these.
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # device index -> the CUstream, as an int
current_cuda_index: Any = getattr(_C, "_cuda_getDevice", None)


def tracing_fake_mode() -> Any:
    """The fake mode of the compilation under way. A backward graph, which is compiled late, may have none."""
    context = torch._guards.TracingContext.try_get()
    return context and context.fake_mode


def new_fake_mode(shape_env: Any) -> Any:
    mode = torch._subclasses.FakeTensorMode(shape_env=shape_env, allow_non_fake_inputs=True)
    mode.allow_scalar_outputs = True
    return mode


def is_first_compilation() -> bool:
    """Whether Dynamo is compiling the present frame for the first time."""
    identity = torch._guards.CompileContext.current_compile_id()
    return identity is not None and identity.frame_compile_id == 0


def is_static_input(placeholder: torch.fx.Node) -> bool:
    """Whether Dynamo knows it for a parameter, a buffer or a tensor marked with `mark_static_address`."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def python_dispatcher() -> Any:
    """Fake tensors with symbolic sizes need PyTorch's Python definitions of composite ops."""
    return _C._EnablePythonDispatcher()


def has_meta_kernel(op: OpOverload) -> bool:
    return _C._dispatch_has_kernel(op.name()) and _C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta")


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in it. Its Python object is not counted."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def owns_memory_alone(tensor: torch.Tensor) -> bool:
    """Whether PyTorch allocated the tensor's storage, and no other tensor lies in it."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage_users(storage) == 1


def is_ordinary_fake(tensor: torch.Tensor) -> bool:
    """Whether it stands for a strided tensor with a storage, unlike a subclass or what `vmap` makes."""
    is_wrapped = is_subclass(tensor) or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (is_wrapped or tensor.is_nested) and tensor.layout == torch.strided


def may_have_been_written(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or tensor._version > 0


def storage_identity(tensor: torch.Tensor) -> int:
    """Unique among the storages that are alive, or that a `StorageWeakRef` refers to."""
    return tensor.untyped_storage()._cdata
