"""Chooses the way for each fallback of a native host, and describes its arguments for that way."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch

from fusewright import compat
from fusewright.aot.decoding import kept_results, op_named
from fusewright.aot.native.shims import (
    C_TYPES,
    NoShim,
    Shims,
    c_types,
    declared_shims,
    device_code,
    pytorch_code,
    type_name,
)
from fusewright.aot.notation import Json, Saved, dtype_named, read_constant, write_constant
from fusewright.devices import plugin_for
from fusewright.errors import Unsupported
from fusewright.lower.schema import out_parameters
from fusewright.options import op_name

ABSENT = -1
KINDS = "none truth narrow integer real complex text tensor item list device gpu number result".split()  # noqa: SIM905
BINDINGS = ("number", "sizes", "strides", "offset")


class _Argument(NamedTuple):
    kind: int
    size: int
    real: float
    imaginary: float
    text: str
    view: list[Any]
    items: list["_Argument"]


class Terms(Protocol):
    """How the table that holds the calls refers to a file's devices, sizes and views."""

    places: list[torch.device]

    def size(self, saved: Saved) -> int: ...

    def view(self, x: Json, memories: list[Json]) -> tuple[Any, ...]: ...


class Calls:
    def __init__(self, table: Terms, shims: Shims) -> None:
        self._table, self._shims = table, shims
        self.packed: list[tuple[Any, ...]] = []
        self.routes: Counter[tuple[str, str]] = Counter()
        self.dispatches = False

    def add(self, step: Json, memories: list[Json]) -> tuple[int, list[int]]:
        """The call's position in the table, and the memories that it is given."""
        op, self._memories, self._used = op_named(step["op"], step["schema"]), memories, list[int]()
        schema = compat.schema(op)
        given = {p.name: value for p, value in zip(schema.arguments, step["args"], strict=False)} | step["kwargs"]
        values = [(p, given[p.name] if p.name in given else _saved(p.default_value)) for p in schema.arguments]
        kept = [(at, x["memory"], x["exact"], x["conj"]) for at, x in kept_results(step).items()]
        try:
            function, shim, arguments, returns, has_out = self._through_shim(op, step, values)
            way, kept = f"the shim {function}", [] if has_out else kept
        except NoShim as reason:
            if op_name(op) in self._shims.chosen:
                raise Unsupported(f"{op} cannot be called through a shim: {reason} ({step['source']})") from None
            self._used, self.dispatches = [], True
            arguments = [self._boxed(parameter.real_type, value) for parameter, value in values]
            way, shim, returns = f"the dispatcher, because {reason}", ABSENT, []
        self.routes[str(op), way] += 1
        names = schema.name, schema.overload_name, step["source"]
        self.packed.append((*names, shim, arguments, returns, list(self._bindings(step)), kept))
        return len(self.packed) - 1, self._used

    def _bindings(self, step: Json) -> Iterator[tuple[int, ...]]:
        """As in `bind_results`, a symbol takes its value from the first place where it stands alone."""
        left = set(step["binds"])
        for at, x in enumerate(step["results"]):
            if x and "size" not in x:
                places = [(size, part, dim) for part in ("sizes", "strides") for dim, size in enumerate(x[part])]
                places.append((x["offset"], "offset", 0))
            else:
                places = [(x["size"], "number", 0)] if x else []
            for size, kind, dim in places:
                if size in left:
                    left.remove(size)
                    start = step["args"][0]["tensor"]["offset"] if kind == "offset" and x["view"] else 0
                    yield self._table.size(size), at, BINDINGS.index(kind), dim, self._table.size(start)

    def _make(
        self, kind: str, size: Any = 0, number: complex = 0.0, text: str = "", view: Any = None, items: Any = ()
    ) -> _Argument:
        self._used += [view["memory"]] if view else []
        views = [self._table.view(view, self._memories)] if view else []
        return _Argument(KINDS.index(kind), self._table.size(size), number.real, number.imag, text, views, list(items))

    def _device(self, number: int) -> list[_Argument]:
        where = self._table.places[number]
        index = self._make("gpu" if where.type == "cuda" else "narrow", ABSENT if where.index is None else where.index)
        return [self._make("narrow", device_code(where)), index]

    def _scalar(self, value: Any, kind: str | None) -> _Argument:
        """A number or a text, as `kind` or else as what it is."""
        match value:
            case {"item": view}:
                dtype = dtype_named(view["dtype"])
                own = "real" if dtype.is_floating_point else "truth" if dtype == torch.bool else "integer"
                return self._make("item", view=view, items=[self._make(kind or own)])
            case {"size": size}:
                return self._make(kind or "integer", size)
            case {"float": _} | {"complex": _}:
                return self._make("real" if "float" in value else "complex", number=read_constant(value))
            case dict():
                ((enumeration, name),) = value.items()
                return self._make(kind or "integer", pytorch_code(enumeration, name))
            case str():
                return self._make("text", text=value)
        return self._make(kind or ("truth" if type(value) is bool else "integer"), int(value))

    def _boxed(self, kind: Any, value: Any) -> _Argument:
        if value is None:
            return self._make("none")
        if isinstance(kind, torch.OptionalType):
            return self._boxed(kind.getElementType(), value)
        if isinstance(kind, torch.ListType):
            items = value if isinstance(value, list) else [value]
            return self._make("list", items=[self._boxed(kind.getElementType(), item) for item in items])
        match value:
            case {"tensor": view}:
                return self._make("tensor", view=view)
            case {"device": number}:
                return self._make("device", items=self._device(number))
        scalar = self._scalar(value, {"float": "real", "bool": "truth", "int": "integer"}.get(type_name(kind)))
        return self._make("number", items=[scalar]) if type_name(kind) == "Tensor" else scalar

    def _in_c(self, kind: Any, value: Any, floating: bool) -> list[_Argument]:
        if isinstance(kind, torch.OptionalType):
            if value is None:
                return [self._make("none") for _ in c_types(kind)]
            first, *rest = self._in_c(kind.getElementType(), value, floating)
            return [self._make("list", items=[first]), *rest]
        if isinstance(kind, torch.ListType):
            listed = value if isinstance(value, list) else [value]
            items = [self._in_c(kind.getElementType(), item, floating)[0] for item in listed]
            return [self._make("list", items=items), self._make("integer", len(items))]
        base, tagged = type_name(kind), value if isinstance(value, dict) else {}
        if base == "Device":
            return self._device(value["device"])
        if base == "Tensor":
            if (view := tagged.get("tensor")) is None or view.get("conj") or view.get("neg"):
                raise NoShim("a tensor argument is a Python number, or a lazily conjugated or negated view")
            return [self._make("tensor", view=view)]
        if "complex" in tagged:
            raise NoShim("it has a complex scalar")
        if base == "number" and "float" not in tagged and not floating:
            raise NoShim("a shim would make a float of its integer scalar")
        return [self._scalar(value, {"double": "real", "int32_t": "narrow"}.get(C_TYPES[base], "integer"))]

    def _through_shim(self, op: Any, step: Json, values: list[tuple[Any, Any]]) -> tuple[Any, ...]:
        schema, where, results = compat.schema(op), self._table.places[step["device"]], step["results"]
        values = sorted(values, key=lambda pair: not pair[0].is_out)
        in_place = op.namespace == "aten" and schema.name.endswith("_")
        returns = [] if in_place or out_parameters(op) else [result.real_type for result in schema.returns]
        types = [part for parameter, _ in values for part in c_types(parameter.real_type)]
        if any(x and x.get("conj") for x in results) or any(type_name(kind) not in C_TYPES for kind in returns):
            raise NoShim("C cannot describe its results")
        pointers, out = [C_TYPES[type_name(kind)] + "*" for kind in returns], None
        if (function := self._shims.chosen.get(op_name(op))) is None:
            if op.namespace != "aten":
                raise NoShim("it is a custom op")
            if plugin_for(where).dispatches_fallbacks:
                raise NoShim(f"{where.type} has no shims")
            stem = f"aoti_torch_{where.type}_{schema.name.removeprefix('aten::')}"
            function = f"{stem}_{schema.overload_name}" if schema.overload_name else stem
            declared = declared_shims(where.type)
            # Some ops, the products among them, have a shim only for the form that fills a given tensor.
            fills = len(results) == 1 and kept_results(step) and not step["binds"]
            if function not in declared and fills and not schema.overload_name:
                function, out, returns, pointers = f"{stem}_out", results[0], [], []
                types.insert(0, C_TYPES["Tensor"])
            if declared.get(function) != types + pointers:
                raise NoShim("PyTorch has no shim for it")
        # With floating operands, an integer scalar that arrives as a double changes nothing.
        tensors = [value["tensor"] for _, value in values if isinstance(value, dict) and "tensor" in value]
        floating = bool(tensors) and all(dtype_named(x["dtype"]).is_floating_point for x in tensors)
        arguments = [self._make("tensor", view=out)] if out else []
        arguments += [part for parameter, value in values for part in self._in_c(parameter.real_type, value, floating)]
        arguments += [self._make("result", at) for at in range(len(returns))]
        number = self._shims.number(function, types + pointers)
        return function, number, arguments, [type_name(kind) == "Tensor" for kind in returns], bool(out)


def _saved(default: Any) -> Any:
    return [*map(_saved, default)] if isinstance(default, list | tuple) else write_constant(default)
