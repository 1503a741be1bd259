"""Calls a native host from the tests, through its C interface."""

import ctypes
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import torch

DTYPES = {
    torch.int64: (0, 64),
    torch.float32: (2, 32),
    torch.bfloat16: (4, 16),
    torch.complex64: (5, 64),
    torch.bool: (6, 8),
}


class DLTensor(ctypes.Structure):
    _fields_ = [
        *[("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)],
        *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
        *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)],
    ]


def described(x):
    if isinstance(x, DLTensor):
        return x
    shape, strides = ((c_int64 * x.ndim)(*part) for part in (x.shape, x.stride()))
    return DLTensor(x.data_ptr(), 1 + x.is_cuda, 0, x.ndim, *DTYPES[x.dtype], 1, shape, strides, 0)


class Host:
    def __init__(self, path, name, weights=True):
        self.library, self.name, self.weights = ctypes.CDLL(str(path.with_name(f"lib{name}.so"))), name, c_void_p()
        self.call("load", bytes(path) if weights else None, 0, byref(self.weights))

    def call(self, function, *arguments):
        if getattr(self.library, f"{self.name}_{function}")(*arguments):
            error = getattr(self.library, f"{self.name}_error")
            error.restype = ctypes.c_char_p
            raise RuntimeError(error().decode())


class Context:
    def __init__(self, host, stream=None):
        self.call, self.handle, self.stream = host.call, c_void_p(), c_void_p(stream)
        host.call("create", host.weights, byref(self.handle))

    def bind(self, name, x):
        self.call("bind", self.handle, name.encode(), None if x is None else byref(described(x)))

    def run(self, *inputs):
        given, outputs, count = (DLTensor * len(inputs))(*map(described, inputs)), POINTER(DLTensor)(), c_size_t()
        self.call("run", self.handle, given, c_size_t(len(inputs)), byref(outputs), byref(count), self.stream)
        return outputs[: count.value]

    def read(self, output):
        dtype = next(dtype for dtype, code in DTYPES.items() if code == (output.code, output.bits))
        x = torch.empty(output.shape[: output.ndim], dtype=dtype)
        self.call("read", self.handle, byref(output), c_void_p(x.data_ptr() or 1), self.stream)
        return x

    def __call__(self, *inputs):
        return [self.read(output) for output in self.run(*inputs)]
