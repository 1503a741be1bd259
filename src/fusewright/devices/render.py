"""The parts of generated source that the CPU and CUDA share: types, literals, expressions, arguments, indentation.

Both define each elementwise primitive as a function of its name in `fw`. Values of narrow float types are held as
`float`, and `fw::rounded<T>` rounds one to what `T` can hold.
"""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch

from fusewright.fusion.kernel import Affine, Kernel, Op
from fusewright.fusion.quantized import Quantized
from fusewright.ir.primitives import ELEMENTWISE, compute_type
from fusewright.ir.sizes import Size

# As they are in memory.
C_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "fw::f16",
    torch.bfloat16: "fw::bf16",
    torch.float8_e4m3fn: "fw::e4m3",
    torch.int64: "fw::i64",
    torch.int32: "fw::i32",
    torch.int16: "fw::i16",
    torch.int8: "fw::i8",
    torch.uint8: "fw::u8",
    torch.bool: "bool",
}
# These only select or flip a sign, so their results need no rounding.
_EXACT = {"where", "maximum", "minimum", "neg", "abs", "copysign", "floor", "ceil", "trunc", "round"}
_UNNAMED = {"number", "size", "position", "inside", "load", "store", "cast", "checked"}


def held_type(dtype: torch.dtype) -> str:
    return C_TYPES[compute_type(dtype)]


def literal(text: str, dtype: torch.dtype) -> str:
    """The `attr` of a `number` op, in C++."""
    if dtype == torch.bool:
        return str(text not in ("False", "0")).lower()
    if not dtype.is_floating_point:
        return (
            f"{held_type(dtype)}({int(text) % 2**64}ull)" if abs(int(text)) >= 2**31 else f"{held_type(dtype)}({text})"
        )
    number = float(text)
    if math.isfinite(number):
        return repr(number) + ("" if dtype == torch.float64 else "f")
    return f"{'-' * (number < 0)}fw::{'infinity' if math.isinf(number) else 'nan'}<{held_type(dtype)}>()"


def expression(kernel: Kernel, op: Op, operands: Sequence[str]) -> str:
    """An elementwise op on the named values."""
    assert op.kind in ELEMENTWISE
    narrow = compute_type(op.dtype) != op.dtype
    if op.kind == "cast":
        narrow &= not kernel.ops[op.args[0]].dtype.itemsize == 1 < op.dtype.itemsize  # 16 bits hold any 8 exactly
        same = compute_type(kernel.ops[op.args[0]].dtype) == compute_type(op.dtype)
        text = operands[0] if same else f"fw::cast<{held_type(op.dtype)}>({operands[0]})"
    else:
        text = f"fw::{op.kind}({', '.join(operands)})"
    return f"fw::rounded<{C_TYPES[op.dtype]}>({text})" if narrow and op.kind not in _EXACT else text


def decoder_traits(found: Quantized) -> str:
    """The template arguments of each device's `fw::Decoder`."""
    kind, bits, signed, offset, order, group = found.coding
    has_zeros = any(weight.zero is not None for weight in found.weights)
    has_shifts = any(weight.shifts is not None for weight in found.weights)
    digits = "".join(map(str, reversed(order)))
    return f"fw::Code::{kind}, {bits}, {signed:d}, {offset}, 0x{digits}, {group or 0}, {has_zeros:d}, {has_shifts:d}"


def kernel_name(scheduler: str, kernels: Sequence[Kernel]) -> str:
    """A name for profilers: the scheduler and the first few ops."""
    kinds = dict.fromkeys(op.kind for kernel in kernels for op in kernel.ops if op.kind not in _UNNAMED)
    return "_".join(["fw", scheduler, *[kind for kind in kinds if kind != scheduler][:5]])


def banner(kernels: Sequence[Kernel]) -> str:
    """The comment at the top of a source file. It plays no part in cache keys."""
    kinds = dict.fromkeys(op.kind for kernel in kernels for op in kernel.ops if op.kind not in _UNNAMED)
    places = dict.fromkeys(source for kernel in kernels for source in kernel.sources)
    lines = [f"ops: {', '.join(kinds) or 'copy'}", *(f"from {place}" for place in places)]
    # A file name is the user's text. A line break or a backslash in it must not end or extend the comment.
    return "".join("// " + re.sub(r"[^ -~]|[?\\]", "_", line) + "\n" for line in lines)


class Arguments:
    """The integers that a kernel gets at launch, so that its source serves other sizes."""

    def __init__(self, spelling: str) -> None:
        self.values: list[Size] = []
        self._spelling = spelling  # with {} for the position
        self._named: dict[Hashable, str] = {}

    def value(self, size: Size, role: Hashable = None) -> str:
        """Sizes share an argument only if they share a role: sharing by chance would make sources differ by chance."""
        if role is None or role not in self._named:
            self._named[role] = self._spelling.format(len(self.values))
            self.values.append(size)
        return self._named[role]

    def affine(self, place: Affine, coordinates: Sequence[str | None], cast: str = "{}") -> str:
        """`place` at a point. An axis whose coordinate is None is left out."""
        terms = [
            name if stride == 1 else f"{name} * {cast.format(self.value(stride, (place.strides, axis)))}"
            for axis, (name, stride) in enumerate(zip(coordinates, place.strides, strict=True))
            if name is not None and stride != 0
        ]
        if place.offset != 0:
            terms.append(cast.format(self.value(place.offset, place)))
        return " + ".join(terms) or "0"


class Writer:
    """Indented lines of source."""

    def __init__(self, depth: int = 0) -> None:
        self._lines: list[str] = []
        self._depth = depth

    def line(self, text: str = "") -> None:
        self._lines += [("  " * self._depth + part).rstrip() for part in text.split("\n")]

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"
