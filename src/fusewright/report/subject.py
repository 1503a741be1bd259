"""Gets a function compiled and runs it for a report, from the same state each time."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import FunctionType
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import profiling
from fusewright.errors import Unsupported
from fusewright.frontend.jit import jit
from fusewright.frontend.jit.function import JitFunction, JitMethod
from fusewright.report.eager_work import uncounted
from fusewright.report.state import SavedState
from fusewright.report.work import counted
from fusewright.runtime.background import submit
from fusewright.runtime.inspect.tap import Action, observing

# `jit` records twice, and once more if the first call sets something up. Two compiled calls must then agree.
MAX_CALLS = 6


def jit_functions(function: Any) -> list[JitFunction]:
    """Those that a call of `function` goes straight to."""
    if hasattr(type(function), "_jit_call"):
        return [function._jit_call, function._jit_forward]
    function = function.forward if isinstance(function, torch.nn.Module) else function
    function = function.func if isinstance(function, JitMethod) else function
    return [function] if isinstance(function, JitFunction) else []


def generation_of(function: Any) -> tuple[str, list[JitFunction]]:
    """If this is a method of a jitted model that has generated: the way that it last took, and what it ran."""
    owner = getattr(function, "__self__", None)
    return owner._jit_generation() if hasattr(type(owner), "_jit_generation") else ("", [])  # type: ignore[union-attr]


def name_of(function: Any) -> str:
    function = profiling.without_dynamo_wrapper(function)
    return getattr(function, "__qualname__", type(function).__name__)


class Subject:
    """`actions` is what one call does once all of it that can be is compiled."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, state: SavedState) -> None:
        self.function, self.args, self.kwargs, self.state = function, args, kwargs, state
        self.name, self.door, self.differentiates = name_of(function), "", False
        self.actions: list[Action] = []
        is_wrapped = jit_functions(function) or generation_of(function)[1] or profiling.is_dynamo_wrapper(function)
        if is_wrapped or self._observed():
            self._settle()
            return
        self.function, self.door = jit(function, strict=True), "fusewright.jit"
        with suppress(Unsupported):
            self._settle()
        if not self.actions:
            self.function, self.door = _through_dynamo(function), "torch.compile"
            self._settle()

    @property
    def remark(self) -> str:
        door = f"It was compiled for this report, through {self.door}. " * bool(self.door)
        gradients = "Its results need gradients, so the backward pass is included." * self.differentiates
        return (door + gradients + generation_of(self.function)[0]).strip()

    def call(self) -> None:
        """With a backward pass if the results need gradients: from the losses, or else from all of them."""
        results = compat.pytree.tree_leaves(self.function(*self.args, **self.kwargs))
        roots = [x for x in results if isinstance(x, torch.Tensor) and x.grad_fn]
        if roots and self.state.differentiable and torch.is_grad_enabled():
            self.differentiates, roots = True, [x for x in roots if not x.ndim] or roots
            with uncounted():
                seeds = [*map(torch.ones_like, roots)]
            torch.autograd.grad(roots, self.state.differentiable, seeds, allow_unused=True)

    def _observed(self) -> list[Action]:
        actions: list[Action] = []
        try:
            with observing(lambda action: nullcontext(actions.append(counted(action)))):  # type: ignore[func-returns-value]
                self.call()
            for function in jit_functions(self.function):
                function.wait()
            submit(lambda: None).result()  # its turn comes when all that was compiling in the background is done
        finally:
            self.state.restore()
        # An eager call of one of our ops runs a program too, but not one that a door has compiled.
        return actions if any(action.options.logbook for action in actions) else []

    def _settle(self) -> None:
        for _ in range(MAX_CALLS):
            earlier, self.actions = self.actions, self._observed()
            if len(earlier) == len(self.actions) > 0:
                break


def _through_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    from fusewright.frontend.dynamo import backend

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps its graphs on a code object, and only a few. This one is not the user's, and is used once.
    fresh = FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    fresh.__qualname__ = name_of(function)
    return torch.compile(fresh, backend=backend, dynamic=False)
