"""`fusewright.jit`: record a real eager run, and run a program for it while nothing that it depended on has changed.

`docs/jit-inside.md` follows a call through these modules.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusewright.frontend.jit.function import JitFunction
from fusewright.frontend.jit.module import jit_module
from fusewright.options import Options

__all__ = ["jit"]


def jit(
    fn_or_module: Callable[..., Any] | None = None,
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    background: bool = False,
    strict: bool = False,
    dynamic: bool | None = None,
) -> Any:
    """Compile a function or a module. The first two calls of a signature run eagerly, and later ones compiled.

    Python runs only in the eager calls, and plain values in closures and globals are fixed until `reset()`.
    A call that cannot be compiled safely runs eagerly with a warning, or raises `Unsupported` if `strict`.
    Once sizes differ between calls, one program serves them all. `dynamic=True` asks for that from the first call,
    and `dynamic=False` forbids it.
    With `background`, calls stay eager until the program is ready; `is_compiled(*args)` and `wait()` tell.
    """
    parsed = Options.parse(mode, options)
    if dynamic is not None and type(dynamic) is not bool:
        raise TypeError(f"dynamic takes True, False or None, not {dynamic!r}.")
    if fn_or_module is None:
        return partial(jit, mode=mode, options=options, background=background, strict=strict, dynamic=dynamic)
    if not callable(fn_or_module):
        raise TypeError(f"jit takes a function or a module, not {type(fn_or_module).__name__}.")
    if dynamic is None and parsed.split_at:  # a server captures each of its sizes at start-up, and then no more
        dynamic = False
    if background:
        parsed = replace(parsed, background=True)
    if isinstance(fn_or_module, torch.nn.Module):
        return jit_module(fn_or_module, parsed, strict, dynamic)
    return JitFunction(fn_or_module, parsed, strict, dynamic)
