"""The containers around a function's inputs and results, without the classes that the model made them of.

A tree is the position of a leaf, or `{"kind": ..., "items": [trees]}` with "keys" if its items have names.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

Tree = Any


class Record(dict[str, Any]):
    """Stands in for a result of one of the model's own classes. Its fields are keys, attributes and positions."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The result has no field {name!r}. Its fields are: {', '.join(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


def describe(spec: Any, positions: Iterator[int]) -> Tree:
    """The tree of a PyTorch `TreeSpec`."""
    if spec.is_leaf():
        return next(positions)
    items, keys = [describe(child, positions) for child in spec.children()], spec.context
    if spec.type is collections.namedtuple:
        return {"kind": "namedtuple", "keys": list(keys._fields), "items": items}
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # a dataclass, whose unset fields come second
        keys = keys[0]
    if isinstance(keys, list) and len(keys) == len(items) and all(type(key) in (str, int) for key in keys):
        is_dict = spec.type in (dict, collections.OrderedDict)
        return {"kind": "dict" if is_dict else "record", "keys": keys, "items": items}
    return {"kind": "list" if spec.type is list else "tuple", "items": items}


def names(tree: Tree, name: str) -> Iterator[str]:
    if isinstance(tree, int):
        yield name
        return
    for key, item in zip(tree.get("keys", range(len(tree["items"]))), tree["items"], strict=True):
        yield from names(item, f"{name}[{key!r}]")


def flatten(tree: Tree, value: Any, name: str) -> Iterator[Any]:
    if isinstance(tree, int):
        yield value
        return
    keys, items = tree.get("keys"), tree["items"]
    if keys is not None and isinstance(value, Mapping) and value.keys() == set(keys):
        children = [value[key] for key in keys]
    elif isinstance(value, tuple | list) and len(value) == len(items) and tree["kind"] != "dict":
        children = list(value)
    elif tree["kind"] == "record" and not isinstance(value, Mapping) and all(hasattr(value, key) for key in keys):
        children = [getattr(value, key) for key in keys]
    else:
        wanted = f"{len(items)} items" if keys is None else f"the keys {keys}"
        raise TypeError(f"{name} must be a {tree['kind']} with {wanted}, as it was in the export.")
    for key, item, child in zip(keys or range(len(items)), items, children, strict=True):
        yield from flatten(item, child, f"{name}[{key!r}]")


def builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """A function from the leaves to the whole."""
    if isinstance(tree, int):
        return itemgetter(tree)
    items, kind, keys = [*map(builder, tree["items"])], tree["kind"], tree.get("keys", ())
    make: Callable[[list[Any]], Any]
    if kind == "namedtuple":
        make = collections.namedtuple("Result", keys)._make  # type: ignore[attr-defined]
    elif kind in ("dict", "record"):
        mapping = dict if kind == "dict" else Record
        make = lambda values: mapping(zip(keys, values, strict=True))  # noqa: E731
    else:
        make = {"tuple": tuple, "list": list}[kind]
    return lambda leaves: make([item(leaves) for item in items])
