"""Fusewright: a compiler for PyTorch programs that fuses ops into generated CPU and CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fusewright import heuristics, llm, ops
from fusewright.aot import export, load
from fusewright.counters import stats
from fusewright.errors import CheckError, FusewrightError, FusewrightWarning, LayoutError, ToolchainError
from fusewright.report import explain, last_run, profile

if TYPE_CHECKING:
    from fusewright.frontend.jit import jit
    from fusewright.runtime.graphs.piecewise import capture_piecewise, get_capture_piecewise, set_capture_piecewise

__all__ = [
    "CheckError",
    "FusewrightError",
    "FusewrightWarning",
    "LayoutError",
    "ToolchainError",
    "capture_piecewise",
    "explain",
    "export",
    "get_capture_piecewise",
    "heuristics",
    "jit",
    "last_run",
    "llm",
    "load",
    "ops",
    "profile",
    "set_capture_piecewise",
    "stats",
]


def __getattr__(name: str) -> Any:
    """The names that bring in the whole compiler are imported when they are first used."""
    if name not in __all__:
        raise AttributeError(f"module 'fusewright' has no attribute {name!r}")
    home = "fusewright.llm.door" if name == "jit" else "fusewright.runtime.graphs.piecewise"
    return globals().setdefault(name, getattr(import_module(home), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
