"""PyTorch's C interface. A shim's signature follows from its op's schema, as in `torchgen/gen_aoti_c_shim.py`."""

import ctypes
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from fusewright.aot.native import installation
from fusewright.errors import Unsupported
from fusewright.options import op_name

_NARROW = ("bool", "ScalarType", "Layout", "MemoryFormat", "DeviceIndex")
C_TYPES = {"Tensor": "AtenTensorHandle", "int": "int64_t", "float": "double", "number": "double", "str": "char*"}
C_TYPES |= dict.fromkeys(_NARROW, "int32_t") | {"Generator": "AtenGeneratorHandle"}


class NoShim(Exception):
    """The call cannot be written with C's types."""


@cache
def pytorch_code(kind: str, name: str) -> int:
    """The number by which PyTorch's C interface knows a dtype, a layout, a memory format or a type of device."""
    library = ctypes.CDLL(str(installation.library("libtorch_cpu.so")))
    if (function := getattr(library, f"aoti_torch_{kind}_{name}", None)) is None:
        raise Unsupported(f"PyTorch's C interface has no {kind} {name}")
    return int(function())


def device_code(where: torch.device) -> int:
    return pytorch_code("device_type", where.type if where.type in ("cpu", "cuda", "xpu", "mps") else "privateuse1")


def type_name(kind: Any) -> str:
    """A type's name, where symbolic numbers count as plain ones."""
    plain = {"SymIntType": "int", "SymFloatType": "float", "SymBoolType": "bool"}
    enumerations = {"ScalarTypeType": "ScalarType", "LayoutType": "Layout", "MemoryFormatType": "MemoryFormat"}
    return (plain | enumerations).get(kind.kind(), str(kind))


def c_types(kind: Any) -> list[str]:
    if isinstance(kind, torch.OptionalType | torch.ListType):
        first, *rest = c_types(kind.getElementType())
        if rest and isinstance(kind, torch.ListType):
            raise NoShim("C cannot describe its arguments")
        return [f"{first}*", *(rest if isinstance(kind, torch.OptionalType) else ["int64_t"])]
    if type_name(kind) == "Device":
        return ["int32_t", "int32_t"]
    if type_name(kind) not in C_TYPES:
        raise NoShim("C cannot describe its arguments")
    return [C_TYPES[type_name(kind)]]


@cache
def declared_shims(device: str) -> dict[str, list[str]]:
    """The shims that PyTorch has for a device, with their parameters' types."""
    header = installation.header(f"torch/csrc/inductor/aoti_torch/generated/c_shim_{device}.h")
    found = re.findall(r"AOTITorchError (\w+)\((.*)\);", header.read_text())
    return {name: [part.replace("const ", "").split()[0] for part in text.split(",")] for name, text in found}


class Shims:
    """The C functions that a library calls. Their names and types are the only part of a model that becomes source."""

    def __init__(self, chosen: Mapping[Any, str]) -> None:
        self.chosen = {op_name(op): function for op, function in chosen.items()}
        for function in self.chosen.values():
            if not (function.isascii() and function.isidentifier()):
                raise Unsupported(f"the shim {function!r} is not the name of a C function")
        self._types: dict[str, list[str]] = {}

    def number(self, function: str, types: list[str]) -> int:
        if self._types.setdefault(function, types) != types:
            raise Unsupported(f"the shim {function} is given to ops with different parameters")
        return list(self._types).index(function)

    def source(self) -> str:
        declarations, entries = "", ""
        for function, types in self._types.items():
            plain = [kind if kind in ("int32_t", "int64_t", "double") else "void*" for kind in types]
            fields = [{"double": "real", "void*": "pointer"}.get(kind, "integer") for kind in plain]
            arguments = ", ".join(f"slots[{at}].{field}" for at, field in enumerate(fields))
            declarations += f'extern "C" int32_t {function}({", ".join(plain)});\n'
            entries += f"  [](const fw::Slot* slots) {{ return ::{function}({arguments}); }},\n"
        return f"{declarations}static const fw::Shim fw_shims[] = {{\n{entries}  nullptr,\n}};\n"
