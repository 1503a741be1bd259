"""The private names by which a tracer gets an op before PyTorch's Python dispatcher replaces it.

PyTorch has a dispatch key that it leaves to its own tests. It ranks above autocast and autograd, and is off unless a
thread turns it on. Kernels that are registered for it therefore change nothing for other code.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_wrapper  # noqa: F401

_C: Any = torch._C
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = _C._parse_dispatch_key(_KEY_NAME)
_libraries: list[torch.library.Library] = []  # a library's registrations end when it is collected

intercepting = partial(_C._IncludeDispatchKeyGuard, _KEY)
without_python_dispatcher = _C._DisablePythonDispatcher


def intercept(kernels: Mapping[Any, Callable[..., Any]]) -> None:
    """Under `intercepting()`, each of these ATen ops will call its kernel. Call this once."""
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    for op, kernel in kernels.items():
        aten.impl(op, kernel, _KEY_NAME)
    _libraries.extend((others, aten))


def pass_on(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Dispatch an op as if it were not intercepted."""
    with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_KEY)):
        return op(*args, **kwargs)


def has_symbolic_fake(op: Any) -> bool:
    """Whether the op has a fake kernel in Python. Those in C++ mostly need concrete sizes."""
    return _C.DispatchKey.Meta in op.py_kernels
