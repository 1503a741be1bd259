"""Fusewright: a compiler for PyTorch programs that fuses ops into generated CPU and CUDA kernels."""

from fusewright import heuristics
from fusewright.counters import stats
from fusewright.errors import FusewrightError, FusewrightWarning, LayoutError, ToolchainError
from fusewright.frontend.jit import jit

__all__ = ["FusewrightError", "FusewrightWarning", "LayoutError", "ToolchainError", "heuristics", "jit", "stats"]
