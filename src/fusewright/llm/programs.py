"""The jitted functions of one model, which all its calls share."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fusewright.devices import device_for
from fusewright.frontend.jit import jit
from fusewright.frontend.jit.function import JitFunction
from fusewright.llm.routine import Routine
from fusewright.llm.step import Stepper

# `jit` records twice, and once more if the first call sets something up. The call after that compiles.
MAX_WARM_UP_CALLS = 4


class Programs:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` are the user's arguments to `jit`."""
        self.stepper = Stepper()
        self.lock = threading.RLock()
        # Steps are padded to a few sizes. Tracing for all sizes would take longer than compiling those.
        self._settings = {**settings, "dynamic": False}
        self._functions: dict[Any, list[JitFunction]] = {}

    def routine(self, kind: Any, functions: Sequence[Any], idle_inputs: Any, where: torch.device) -> Routine:
        """Compiled at once, so that no request runs eagerly. For that it runs on the inputs as they are now."""
        with self.lock:
            if kind not in self._functions:
                made: list[Any] = [jit(function, **self._settings) for function in functions]
                self._functions[kind] = [getattr(each, "_jit_call", each) for each in made]
            for jitted in self._functions[kind]:
                for _ in range(0 if self._settings.get("background") else MAX_WARM_UP_CALLS):
                    if jitted.is_compiled(idle_inputs):
                        break
                    jitted(idle_inputs)
        device = device_for(where)
        return Routine(self._functions[kind], idle_inputs, device.graphs if device else None)


class Uncompiled(Programs):
    """For the survey, which runs a few steps only."""

    def routine(self, kind: Any, functions: Sequence[Any], idle_inputs: Any, where: torch.device) -> Routine:
        return Routine(functions, idle_inputs, None)
