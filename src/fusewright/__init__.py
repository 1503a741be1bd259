"""Fusewright: a compiler for PyTorch programs that fuses ops into generated CPU and CUDA kernels."""

from fusewright import heuristics, ops
from fusewright.aot import export, load
from fusewright.counters import stats
from fusewright.errors import CheckError, FusewrightError, FusewrightWarning, LayoutError, ToolchainError
from fusewright.frontend.jit import jit
from fusewright.report import explain, last_run, profile
from fusewright.runtime.piecewise import capture_piecewise, get_capture_piecewise, set_capture_piecewise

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
    "load",
    "ops",
    "profile",
    "set_capture_piecewise",
    "stats",
]
