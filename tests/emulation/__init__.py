"""Runs generated CUDA source on the CPU, so that kernels are tested without a GPU."""

from tests.emulation.card import EmulatedCard
from tests.emulation.toolchain import SANITIZED, run_sanitized

__all__ = ["SANITIZED", "EmulatedCard", "run_sanitized"]
