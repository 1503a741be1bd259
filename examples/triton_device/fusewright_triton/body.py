"""Writes a kernel's ops as Triton, over a tile whose rows are outer points (`x`) and whose columns inner ones (`r`)."""

import math
from collections.abc import Iterable, Sequence

import torch

from fusewright.devices import Assumptions, Code, Kernel, Op

# As they are in memory. A 16-bit float is held as a float32, and rounded after each op.
TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",
    torch.int64: "tl.int64",
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
    torch.bool: "tl.int8",
}
_HELD = {**TYPES, torch.float16: "tl.float32", torch.bfloat16: "tl.float32", torch.bool: "tl.int1"}
_LOADED = {torch.float16: "{}.to(tl.float32)", torch.bfloat16: "from_bfloat16({})", torch.bool: "{} != 0"}
_STORED = {torch.float16: "{}.to(tl.float16)", torch.bfloat16: "to_bfloat16({})", torch.bool: "{}.to(tl.int8)"}

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_OPERATORS |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_FORMULAS = {
    **{kind: f"{{0}} {sign} {{1}}" for kind, sign in _OPERATORS.items()},
    **{kind: f"tl.{kind}({{0}})" for kind in ("abs", "floor", "ceil", "sqrt", "exp", "exp2", "log", "log2", "erf")},
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "neg": "0 - {0}",
    "bitwise_not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "fma": "tl.fma({0}, {1}, {2})",
    "rsqrt": "1 / tl.sqrt({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "tanh": "tanh({0})",
    "normal_cdf": "(1 + tl.erf({0} * 0.7071067811865476)) * 0.5",
}
# By the type that is held: `/` and `tl.sqrt` only approximate in float32, and 0 - x loses the sign of a zero.
_EXCEPTIONS = {
    ("div", "tl.float32"): "tl.div_rn({0}, {1})",
    ("sqrt", "tl.float32"): "tl.sqrt_rn({0})",
    ("neg", "tl.float32"): "{0} * -1",
    ("neg", "tl.float64"): "{0} * -1",
    ("bitwise_not", "tl.int1"): "{0} == 0",
}
# How a fold takes in one more term, and how it folds a tile's columns.
_FOLDS = {
    "sum": ("{0} + {1}", "tl.sum({0}, 1, keep_dims=True)"),
    "matmul": ("{0} + {1}", "tl.sum({0}, 1, keep_dims=True)"),
    "amax": ("maximum({0}, {1})", "or_nan(tl.max({0}, 1, keep_dims=True), {0})"),
    "amin": ("minimum({0}, {1})", "or_nan(tl.min({0}, 1, keep_dims=True), {0})"),
}
PRIMITIVES = (*_FORMULAS, *_FOLDS)

_HEAD = """import triton
import triton.language as tl
from fusewright_triton.helpers import from_bfloat16, maximum, minimum, or_nan, tanh, to_bfloat16


@triton.jit
"""
# Coordinates are found by division, which is much quicker in 32 bits.
_MAX_NARROW_POINTS = 1 << 30


class Body:
    """Op number 3 is the variable `v3`, and the coordinate on axis 1 is `c1`."""

    def __init__(self, kernel: Kernel, sizes: Assumptions, rows: int, columns: int = 1) -> None:
        self.kernel, self.rows, self.columns = kernel, rows, columns
        self.lines: list[str] = []
        self.indent = "    "
        self.values: list = []
        self.known: set[int] = set()
        narrow = all(sizes.at_most(math.prod(extents), _MAX_NARROW_POINTS) for extents in (kernel.outer, kernel.inner))
        self.index = "tl.int32" if narrow else "tl.int64"
        for at, buffer in enumerate(kernel.buffers):
            self.line(f"p{at} = tl.cast(address{at}, tl.int64).to(tl.pointer_type({TYPES[buffer.dtype]}))")
        self.line(f"x = tl.program_id(0).to({self.index}) * {rows} + tl.arange(0, {rows})[:, None]")
        self.coordinates("x", kernel.outer, 0)

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def size(self, size) -> str:
        """Sizes are arguments, so that one source serves many shapes."""
        self.values.append(size)
        return f"n{len(self.values) - 1}"

    def coordinates(self, flat: str, extents: Sequence, first_axis: int) -> None:
        self.line(f"{flat}_in = {flat} < {self.size(math.prod(extents))}")
        for at, extent in enumerate(extents):
            text = f"{flat} // {self.size(math.prod(extents[at + 1 :]))}" if at + 1 < len(extents) else flat
            text += f" % {self.size(extent)}" if at else ""
            self.line(f"c{first_axis + at} = ({text}).to(tl.int64)")

    def inner_points(self, start: str = "0") -> None:
        self.line(f"r = {start} + tl.arange(0, {self.columns})[None, :].to({self.index})")
        self.coordinates("r", self.kernel.inner, len(self.kernel.outer))

    def affine(self, place) -> str:
        steps = [(axis, stride) for axis, stride in enumerate(place.strides) if stride != 0]
        terms = [f"c{axis}" if stride == 1 else f"c{axis} * {self.size(stride)}" for axis, stride in steps]
        return " + ".join((terms or ["c0 * 0"]) + ([self.size(place.offset)] if place.offset != 0 else []))

    def access(self, at: int) -> tuple[str, str]:
        """The pointers of a load or a store, and its mask."""
        op = self.kernel.ops[at]
        masks = ["x_in", *["r_in"] * self.kernel.is_inner(at), *[f"v{op.mask}"] * (op.mask is not None)]
        # The term that adds nothing gives the pointers the mask's shape.
        shape = " + x * 0" + " + r * 0" * self.kernel.is_inner(at)
        return f"p{op.attr.buffer} + ({self.affine(op.attr.place)}{shape})", " & ".join(masks)

    def compute(self, roots: Iterable[int]) -> None:
        """These ops and all that they need, short of folds."""
        for at in self.kernel.needed(roots, self.known):
            self.line(f"v{at} = {self.expression(at, self.kernel.ops[at])}")
            self.known.add(at)

    def expression(self, at: int, op: Op) -> str:
        operands, held = [f"v{arg}" for arg in op.args], _HELD[op.dtype]
        match op.kind:
            case "number":
                return _number(op.attr, op.dtype)
            case "size":
                return f"tl.full([1, 1], {self.size(op.attr)}, tl.int64)"
            case "position":
                return self.affine(op.attr)
            case "inside":
                self.line(f"place{at} = {self.affine(op.attr[0])}")
                return f"(place{at} >= 0) & (place{at} < {self.size(op.attr[1])})"
            case "load":
                return _LOADED.get(op.dtype, "{}").format("tl.load({}, {}, other=0)".format(*self.access(at)))
            case "cast":
                text = f"{operands[0]} != 0" if op.dtype == torch.bool else f"{operands[0]}.to({held})"
            case _:
                text = _EXCEPTIONS.get((op.kind, held), _FORMULAS[op.kind]).format(*operands)
        if op.dtype in (torch.float16, torch.bfloat16):
            return _LOADED[op.dtype].format(_STORED[op.dtype].format(f"({text})"))
        return text

    def start(self, fold: int) -> str:
        """A tile of what a fold starts from."""
        kind, dtype = self.kernel.ops[fold][:2]
        limits = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        first = {"amax": limits[0], "amin": limits[1]}.get(kind, 0)
        return _number(repr(first), dtype, [self.rows, self.columns])

    def term(self, fold: int) -> str:
        op = self.kernel.ops[fold]
        product = " * ".join(f"v{arg}.to({_HELD[op.dtype]})" for arg in op.args)
        return f"tl.where(r_in, {product}, {self.start(fold)})"

    def take_in(self, fold: int) -> None:
        self.line(f"tile{fold} = " + _FOLDS[self.kernel.ops[fold].kind][0].format(f"tile{fold}", self.term(fold)))

    def finish(self, fold: int) -> None:
        self.line(f"v{fold} = " + _FOLDS[self.kernel.ops[fold].kind][1].format(f"tile{fold}"))

    def operands(self, positions: Iterable[int]) -> list[int]:
        return [arg for at in positions for arg in self.kernel.ops[at].args]

    def store(self, stores: Sequence[int]) -> None:
        """A buffer that is stored may be the memory of one that is loaded, so all loads come first."""
        self.compute(self.operands(stores))
        if self.kernel.inner:
            self.line("tl.debug_barrier()")  # the threads of a row each load what only one of them stores
        for at in stores:
            op, (pointers, mask) = self.kernel.ops[at], self.access(at)
            self.line(f"tl.store({pointers}, {_STORED.get(op.dtype, '{}').format(f'v{op.args[0]}')}, {mask})")

    def code(self, name: str) -> Code:
        parameters = [f"address{at}" for at in range(len(self.kernel.buffers))]
        parameters += [f"n{at}" for at in range(len(self.values))]
        source = f"{_HEAD}def {name}({', '.join(parameters)}):\n" + "\n".join(self.lines) + "\n"
        return Code(name, source, self.values, [(math.prod(self.kernel.outer) + self.rows - 1) // self.rows])


def _number(text: str, dtype: torch.dtype, shape: Sequence[int] = (1, 1)) -> str:
    if dtype == torch.bool:
        return f"tl.full({list(shape)}, {int(text not in ('False', '0'))}, tl.int8) != 0"
    value = f'float("{text}")' if text.lstrip("-") in ("inf", "nan") else text
    return f"tl.full({list(shape)}, {value}, {_HELD[dtype]})" if text != "-0.0" else f"{_number('0', dtype)} * -1"
