"""Straight-line Python, generated once for a program so that a call walks no graph.

Only names and integers go into the text. Every other value, the user's strings among them, is a global of the script.
"""

from collections.abc import Callable, Iterable
from typing import Any

from fusewright import compat
from fusewright.ir.graph import Operand
from fusewright.ir.sizes import FUNCTIONS, Expr
from fusewright.program.program import Memory, Window
from fusewright.runtime.fallbacks import retyped


class Script:
    def __init__(self, **names: Any) -> None:
        self.lines: list[str] = []
        self.names = {**FUNCTIONS, "reinterpret": compat.reinterpret, "retyped": retyped, **names}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (int, bool):
            return repr(value)
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self.names[name] = value
        return name

    def argument(self, tree: Any, tensor: Callable[[Operand], str], size: Callable[[Expr], str]) -> str:
        """An argument of a fallback, or an output."""
        if type(tree) is Operand:
            return tensor(tree) + ".item()" * tree.item
        if type(tree) in (list, tuple):
            items = listed(self.argument(item, tensor, size) for item in tree)
            return f"[{items}]" if type(tree) is list else f"({items})"
        return size(tree) if isinstance(tree, Expr) else self.constant(tree)

    def function(self, name: str) -> Callable[..., Any]:
        # The function leaves its own globals, so that no cycle delays freeing what it holds.
        exec(compile("\n".join(self.lines), f"<fusewright {name}>", "exec"), self.names)
        return self.names.pop(name)


def listed(items: Iterable[object]) -> str:
    """Items with a comma after each, which makes a tuple of any length."""
    return " ".join(f"{item}," for item in items)


def is_plain(memory: Memory, window: Window, operand: Operand) -> bool:
    """Whether sizes and strides are all that may set a window apart from its memory's tensor."""
    return window.dtype == memory.dtype and not (operand.conj or operand.neg or window.dtype.is_complex)
