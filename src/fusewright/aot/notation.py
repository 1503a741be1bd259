"""Sizes, geometries and constants, to and from the JSON of a .fw file."""

from functools import reduce
from typing import Any

import torch

from fusewright.errors import Unsupported
from fusewright.fusion.geometry import Geometry, Grid, Tasks, TensorMap
from fusewright.ir import sizes
from fusewright.ir.sizes import Expr, Size

# A size in a file is an integer, or the name of a symbol or of a definition.
Saved = int | str
Json = dict[str, Any]

_OPERATIONS: dict[str, Any] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: sizes.product(factors),
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "min": lambda *args: reduce(sizes.minimum, args),
    "max": lambda *args: reduce(sizes.maximum, args),
    "ceil_log2": lambda a: sizes.apply("ceil_log2", a),
    "exp2": lambda a: sizes.apply("exp2", a),
}
_ENUMERATIONS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


class SizeWriter:
    """Gives each distinct operation a name. A definition refers only to earlier ones."""

    def __init__(self) -> None:
        self._names: dict[tuple[Saved, ...], str] = {}
        self._known: dict[Expr, Saved] = {}

    @property
    def definitions(self) -> dict[str, list[Saved]]:
        return {name: list(operation) for operation, name in self._names.items()}

    def __call__(self, size: Size) -> Saved:
        if isinstance(size, int):
            return int(size)
        if size not in self._known:
            self._known[size] = self._write(size)
        return self._known[size]

    def each(self, items: Any) -> list[Saved]:
        return [*map(self, items)]

    def _write(self, size: Expr) -> Saved:
        if size.kind == "symbol":
            return size.text
        if size.kind != "sum":
            return self._define(size.kind, *self.each(size.args))
        terms = [self.each(factors if scale == 1 and factors else (scale, *factors)) for factors, scale in size.args]
        named = [self._define("mul", *term) if len(term) > 1 else term[0] for term in terms]
        return self._define("add", *named) if len(named) > 1 else named[0]

    def _define(self, *operation: Saved) -> str:
        return self._names.setdefault(operation, f"e{len(self._names)}")


class SizeReader:
    """Symbols get new names, because those of sizes end up in generated scripts."""

    def __init__(self, definitions: dict[str, list[Saved]]) -> None:
        self._definitions = definitions
        self._known: dict[str, Size] = {}

    def symbol(self, name: str, low: int | None = None) -> Expr:
        made = self._known.setdefault(name, sizes.symbol(f"s{len(self._known)}", low))
        assert isinstance(made, Expr)
        return made

    def __call__(self, saved: Saved) -> Size:
        if not isinstance(saved, str):
            return integer(saved)
        if saved not in self._known:
            operation, *operands = self._definitions[saved]
            self._known[saved] = _OPERATIONS[str(operation)](*self.each(operands))
        return self._known[saved]

    def each(self, items: Any) -> tuple[Size, ...]:
        return tuple(map(self, items))


def write_geometry(geometry: Geometry, size: SizeWriter) -> Json:
    def fields(record: Any) -> Json:
        return {name: size(x) if isinstance(x, Expr) else x for name, x in record._asdict().items()}

    if isinstance(geometry, Grid):
        return {"cuda": fields(geometry) | {"maps": [*map(fields, geometry.maps)]}}
    return {"cpu": fields(geometry)} if isinstance(geometry, Tasks) else {"plugin": size.each(geometry)}


def read_geometry(saved: Json, size: SizeReader) -> Geometry:
    match saved:
        case {"cuda": grid}:
            maps = [[x[field] for field in TensorMap._fields] for x in grid["maps"]]
            return Grid(
                size(grid["blocks"]),
                integer(grid["threads"]),
                integer(grid["cluster"]),
                size(grid["shared_bytes"]),
                None if grid["carve_out"] is None else integer(grid["carve_out"]),
                bool(grid["starts_early"]),
                tuple(TensorMap._make(size.each(numbers)) for numbers in maps),
            )
        case {"cpu": tasks}:
            return Tasks._make(size(tasks[field]) for field in Tasks._fields)
    return size.each(saved["plugin"])


def size_text(saved: Saved, definitions: dict[str, list[Saved]]) -> str:
    if not isinstance(saved, str) or saved not in definitions:
        return str(saved)
    operation, *operands = definitions[saved]
    texts = [size_text(operand, definitions) for operand in operands]
    signs = {"add": " + ", "mul": "*"}
    return signs[operation].join(texts) if operation in signs else f"{operation}({', '.join(texts)})"


def range_text(symbol: dict[str, Any]) -> str:
    """The values that the input which gives a symbol may have."""
    scale, shift = symbol["scale"], symbol["shift"]
    end = "or more" if symbol["max"] is None else f"to {symbol['max'] * scale + shift}"
    return f"{symbol['min'] * scale + shift} {end}" + f" in steps of {scale}" * (scale > 1)


def integer(saved: Any) -> int:
    if type(saved) is not int:
        raise TypeError(f"{saved!r} is not an integer")
    return saved


def name_of(value: Any) -> str:
    return str(value).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    return read_constant({"dtype": name})


def write_constant(value: Any) -> Any:
    """Floats are text, since JSON has neither infinities nor a difference between 1 and 1.0."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return {"float": repr(float(value))}
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    for tag, kind in _ENUMERATIONS.items():
        if isinstance(value, kind):
            return {tag: name_of(value)}
    raise Unsupported(f"a value of type {type(value).__name__} cannot be saved")


def read_constant(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    ((tag, text),) = saved.items()
    if tag == "float":
        return float(text)
    if tag == "complex":
        return complex(*map(float, text))
    if not isinstance(value := vars(torch).get(text), _ENUMERATIONS[tag]):
        raise ValueError(f"this PyTorch has no {tag} {text!r}")
    return value
