"""A PrivateUse1 device called "toy", whose memory is the host's. No process can be rid of one, so this is a script."""

import ctypes

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.dlpack import from_dlpack, to_dlpack

from fusewright import compat
from fusewright.devices import Plugin

# DLPack's numbers. In a DLTensor the device's type follows the pointer to the data.
HOST, EXTENSION = 1, 12
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")


class Toy(Plugin):
    borrows = "cpu"
    alignment = 64
    fallback_ops = ["aten::tanh"]


def relabelled(tensor, kind):
    """The same memory as a tensor of another device."""
    capsule = to_dlpack(compat.reinterpret(tensor, tensor.shape, tensor.stride(), 0))
    ctypes.c_int32.from_address(_pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)).value = kind
    return from_dlpack(capsule)


def on_host(tensor):
    return relabelled(tensor, HOST) if tensor.device.type == "toy" else tensor


def run_on_host(op, *args, **kwargs):
    host_args, host_kwargs = tree_map_only(torch.Tensor, on_host, (args, kwargs))
    result = op(*host_args, **host_kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
    if op._schema.is_mutable and op._schema.returns:
        outs = tuple(kwargs[p.name] for p in op._schema.arguments if p.is_out) or args[:1]
        return outs[0] if len(outs) == 1 else outs
    return tree_map_only(torch.Tensor, lambda x: relabelled(x, EXTENSION), result)


def as_strided(x, sizes, strides, offset=None):
    return compat.reinterpret(x, sizes, strides, 0 if offset is None else offset - x.storage_offset())


def view(x, sizes):
    shaped = torch.empty_strided(x.shape, x.stride(), device="meta").view(sizes)
    return as_strided(x, shaped.shape, shaped.stride())


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def install():
    _setup_privateuseone_for_python_backend("toy")
    libraries[0].fallback(run_on_host, "PrivateUse1")
    kernels = {"as_strided": as_strided, "_reshape_alias": as_strided, "view": view, "_copy_from": copy_from}
    for name, kernel in kernels.items():
        libraries[1].impl(name, kernel, "PrivateUse1")


def layer(x, weight):
    return (torch.tanh(x @ weight) * 2 + 1).softmax(-1)


def steps_at_both_doors():
    import fusewright

    x, weight = torch.randn(40, 8), torch.randn(8, 50)
    torch._dynamo.reset()
    for compiled in (torch.compile(layer, backend="fusewright", fullgraph=True), fusewright.jit(layer, strict=True)):
        for _ in range(3):
            x = x.flip(0) + 1
            inputs, before = (x.to("toy"), weight.to("toy")), fusewright.stats()
            result = compiled(*inputs)
            assert result.device.type == "toy"
            torch.testing.assert_close(result.cpu(), layer(x, weight))
        after = fusewright.stats()
        yield after.kernel_launches - before.kernel_launches, after.fallback_calls - before.fallback_calls


def main():
    from fusewright import devices, testing

    install()
    toy = torch.device("toy", 0)
    # The entry point alone brings the plug-in: the product and tanh are calls, and the rest is one kernel.
    assert type(devices.plugin_for(toy)).__name__ == "Toy" and devices.plugin_for(toy).dispatches_fallbacks
    assert (steps := list(steps_at_both_doors())) == [(1, 2)] * 2, steps
    counts = testing.check_device("toy", "copies", "writes", "misaligned", "fallbacks", "symbolic_sizes")
    assert all(kernels for kernels, _ in counts.values()), counts
    with devices.use(Plugin, "toy"):
        assert (steps := list(steps_at_both_doors())) == [(0, 5)] * 2, steps
        counts = testing.check_device("toy", "copies", "writes", "fallbacks", "symbolic_sizes")
        assert not any(kernels for kernels, _ in counts.values()), counts


if __name__ == "__main__":
    main()
