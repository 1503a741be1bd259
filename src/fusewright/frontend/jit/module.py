"""What `jit` returns for a module: a twin of a derived class, which shares all attributes with the original."""

import copy
import functools
from typing import Any

import torch

from fusewright import compat
from fusewright.frontend.jit.function import JitFunction
from fusewright.options import Options


def jit_module(module: torch.nn.Module, options: Options, strict: bool, dynamic: bool | None = None) -> torch.nn.Module:
    if hasattr(type(module), "_jit_call"):
        module = module._jit_call.__wrapped__  # type: ignore[union-attr, assignment]
    base: Any = type(module)
    twin = object.__new__(_derive(base))
    object.__setattr__(twin, "__dict__", vars(module))
    object.__setattr__(twin, "_jit_call", JitFunction(module, options, strict, dynamic))
    object.__setattr__(twin, "_jit_forward", JitFunction(module.forward, options, strict, dynamic))
    object.__setattr__(twin, "_jit_settings", (options, strict, dynamic))
    return twin


@functools.lru_cache(maxsize=256)
def _derive(base: Any) -> Any:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._jit_call(*args, **kwargs)

    def is_compiled(self: Any, /, *args: Any, **kwargs: Any) -> bool:
        return self._jit_call.is_compiled(*args, **kwargs) or self._jit_forward.is_compiled(*args, **kwargs)

    def wait(self: Any) -> None:
        self._jit_call.wait()
        self._jit_forward.wait()

    def reset(self: Any) -> None:
        self._jit_call.reset()
        self._jit_forward.reset()

    def forward(self: Any) -> Any:
        return self._jit_forward

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return jit_module(copy.deepcopy(self._jit_call.__wrapped__, memo), *self._jit_settings)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        return jit_module, (self._jit_call.__wrapped__, *self._jit_settings)

    compat.hide_from_dynamo(__call__)
    members: dict[str, Any] = {
        "__slots__": ("_jit_call", "_jit_forward", "_jit_settings"),
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        # `type(self)(...)`, as in a slice of a Sequential, makes an ordinary module.
        "__new__": lambda cls, *args, **kwargs: base(*args, **kwargs),
        "forward": _Default(forward),
        **{method.__name__: method for method in (__call__, __deepcopy__, __reduce_ex__)},
        **{method.__name__: method for method in (is_compiled, wait, reset) if not hasattr(base, method.__name__)},
    }
    return type(base)(base.__name__, (base,), members)


class _Default:
    """A property that an instance's own attribute overrides."""

    def __init__(self, get: Any) -> None:
        self._get = get

    def __get__(self, instance: Any, owner: Any) -> Any:
        return owner.__base__.forward if instance is None else self._get(instance)
