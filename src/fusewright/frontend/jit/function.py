"""The callable that `jit` returns for a function."""

import copy
import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from fusewright import compat
from fusewright.frontend.jit.dispatcher import Dispatcher
from fusewright.frontend.jit.hot_path import MISS
from fusewright.frontend.jit.naming import Recording
from fusewright.frontend.jit.structure import Wrapper
from fusewright.options import Options
from fusewright.runtime.inspect.tap import Tap


class JitFunction(Wrapper):
    def __init__(
        self, function: Callable[..., Any], options: Options, strict: bool, dynamic: bool | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._dispatcher = Dispatcher(function, options, strict, dynamic)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._dispatcher.latest(args, kwargs)
        if result is MISS:
            return self._dispatcher.call(args, kwargs)
        return result

    def is_compiled(self, /, *args: Any, **kwargs: Any) -> bool:
        """Whether a call with these arguments would now run a program that is ready."""
        return self._dispatcher.is_compiled(args, kwargs)

    def wait(self) -> None:
        """Wait for the compilations that have started, and raise the error of one that failed."""
        self._dispatcher.wait()

    def reset(self) -> None:
        """Forget every recording, so that closures and globals are read again."""
        self._dispatcher.reset()

    @property
    def latest_taps(self) -> list[Tap]:
        """The programs of the latest call that ran compiled."""
        version = self._dispatcher.latest_version
        return [compiled.tap for compiled in version.programs()] if version else []

    @property
    def latest_recording(self) -> Recording | None:
        """That of the latest call that ran compiled."""
        return version.recording if (version := self._dispatcher.latest_version) else None

    @property
    def _settings(self) -> tuple[Options, bool, bool | None]:
        return self._dispatcher.options, self._dispatcher.strict, self._dispatcher.dynamic

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_bound = instance is None or not hasattr(type(self.__wrapped__), "__get__")
        return self if is_bound or isinstance(self.__wrapped__, MethodType) else JitMethod(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> "JitFunction":
        """A copy of a model whose `forward` is jitted must run the copy."""
        return JitFunction(copy.deepcopy(self.__wrapped__, memo), *self._settings)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is self:  # a decorated function, which its name stands for
            return name
        return JitFunction, (self.__wrapped__, *self._settings)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"


class JitMethod(functools.partial[Any]):
    """A jitted function of a class, bound to an instance."""

    def is_compiled(self, /, *args: Any, **kwargs: Any) -> bool:
        return self.__func__.is_compiled(*self.args, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("__func__", "__self__"):
            return self.func if name == "__func__" else self.args[0]
        if name in ("wait", "reset", "__name__", "__qualname__"):
            return getattr(self.func, name)
        raise AttributeError(name)


compat.hide_from_dynamo(JitFunction.__call__)
