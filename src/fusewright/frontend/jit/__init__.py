"""`fusewright.jit`: record a real eager run, and replay it compiled while nothing that it depended on has changed.

What a call depends on    `structure` (arguments), `watch` (modules, closures, globals), `modes`, `streams`
Recording it              `recording`, under `observer` and `sentry`; then `aliasing`, `probes`, `results`
Running it again          `replay` writes the hot path; `function` and `module` are what the user holds
When to do which          `dispatcher`, with `policy`, `cases`, `compare` and `refusal`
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
) -> Any:
    """Compile a function or a module. The first two calls of a signature run eagerly, and later ones compiled.

    Python runs only in the eager calls, and plain values in closures and globals are fixed until `reset()`.
    A call that cannot be replayed safely runs eagerly with a warning, or raises `Unsupported` if `strict`.
    With `background`, calls stay eager until the program is ready; `is_compiled(*args)` and `wait()` tell.
    """
    parsed = Options.parse(mode, options)
    if fn_or_module is None:
        return partial(jit, mode=mode, options=options, background=background, strict=strict)
    if not callable(fn_or_module):
        raise TypeError(f"jit takes a function or a module, not {type(fn_or_module).__name__}.")
    if background:
        parsed = replace(parsed, background=True)
    if isinstance(fn_or_module, torch.nn.Module):
        return jit_module(fn_or_module, parsed, strict)
    return JitFunction(fn_or_module, parsed, strict)
