"""What a jitted function tells its user: why it records a call, and why it runs one eagerly."""

import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from fusewright.errors import FusewrightWarning, Unsupported
from fusewright.frontend.jit.modes import mode_difference
from fusewright.frontend.jit.obstacle import Obstacle, Remedy
from fusewright.frontend.jit.situation import ARGUMENT_ROOTS
from fusewright.frontend.jit.structure import difference

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class Messages:
    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        self.name = getattr(function, "__qualname__", type(function).__name__)
        self.warned: set[Remedy] = set()
        self.has_compiled = False
        self._function, self._strict = function, strict

    def report(self, obstacle: Obstacle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Warn once for each remedy, or raise if strict."""
        cause, remedy, source = obstacle
        if remedy in self.warned and not self._strict:
            return
        why = f"because {cause} ({source or self.definition()}). {remedy.value}"
        if self._strict:
            raise Unsupported(f"jit cannot compile {self.name}, {why}")
        self.warned.add(remedy)
        text = f"jit runs {self.name} eagerly{_which_calls(args, kwargs)}, {why} {self._reach(obstacle)}"
        warnings.warn(text, FusewrightWarning, stacklevel=_user_stack_level())

    def _reach(self, obstacle: Obstacle) -> str:
        if self.has_compiled:
            return "Its other calls run compiled, so this matters only if calls like this one take much of the time."
        if any(f" {root}[" in obstacle.cause for root in ARGUMENT_ROOTS):
            return "Calls with other arguments can still compile."
        return "None of its calls has compiled so far."

    def definition(self) -> str:
        function = self._function.forward if isinstance(self._function, torch.nn.Module) else self._function
        code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else "no source"


def novelty(old_key: tuple[Any, ...], key: tuple[Any, ...]) -> str:
    """Where a signature differs from an earlier one."""
    (old_modes, old_tokens, old_states), (modes, tokens, states) = old_key, key
    if old_modes != modes:
        return mode_difference(old_modes)
    changes = [difference(old_tokens, tokens, ARGUMENT_ROOTS)]
    changed = ((a, b) for a, b in zip(old_states, states, strict=False) if a is not b)
    changes += [difference(a.tokens, b.tokens, b.roots) for a, b in changed]
    return next(filter(None, changes), "the set of signatures that are cached")


def _which_calls(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    named = [*(("a tensor", x) for x in args), *kwargs.items()]
    shapes = (f"{name} of shape {tuple(x.shape)}" for name, x in named if type(x) is torch.Tensor and not x.is_nested)
    return next((f" for calls like this one, with {text}" for text in shapes), "")


def _user_stack_level() -> int:
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    return level
