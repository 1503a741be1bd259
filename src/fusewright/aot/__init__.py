"""Ahead of time: `export` writes a .fw file, and `load` runs one. docs/format.md describes the file."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fusewright.options import Options

if TYPE_CHECKING:
    from fusewright.aot.loaded import Loaded


def export(
    model: Any,
    args: Sequence[Any] | None,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    mode: str | None = None,
    march: str | None = None,
    native: bool = False,
) -> None:
    """Compile a module, a function or a `torch.export` program for inference, and save it with its weights.

    `args`, `kwargs` and `dynamic_shapes` are those of `torch.export.export`; a program takes None for them all.
    `march` is the C++ compiler's name for the oldest CPU that must run the file, by default this one.
    With `native`, a shared library and a C header that run the file without Python are written beside it.
    """
    from fusewright.aot import saving
    from fusewright.aot.native import build

    options = Options.parse(mode)
    saving.save(saving.exported(model, args, kwargs, dynamic_shapes), path, options, march, build if native else None)


def load(path: str | os.PathLike[str]) -> "Loaded":
    """The function in a .fw file. The file holds native code, so load only one that you would trust as a library."""
    from fusewright.aot.loaded import Loaded

    return Loaded(path)
