"""The settings of PyTorch, global or for this thread, that decide which ops a function runs."""

from operator import call
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.frontend.jit.refusal import Refused, Remedy

# One guard for each combination of settings seen so far. There are few, and they compare by identity.
_guards: list[Any] = []


class Modes(NamedTuple):
    guard: Any
    inference: bool
    default_devices: tuple[torch.device, ...]
    backends: str


def backend_flags() -> list[Any]:
    return [*map(call, compat.BACKEND_FLAGS), torch.cuda.current_device() if torch.cuda.is_initialized() else 0]


def current_modes() -> Modes:
    devices = compat.default_device_modes()
    if devices is None or compat.dispatch_mode_count():
        raise Refused("a torch function or dispatch mode is active, and has to see each op", Remedy.MODE)
    if compat.is_transforming():
        raise Refused("it is called under vmap, grad, forward-mode AD or a tracer", Remedy.MODE)
    for guard in _guards:
        if guard.check():
            break
    else:
        _guards.append(guard := compat.GlobalStateGuard())
    return Modes(guard, torch.is_inference_mode_enabled(), devices, str(backend_flags()))


def mode_difference(old: Modes) -> str:
    """How the present settings differ from these."""
    return old.guard.reason().strip() or "inference mode, the default device or a torch.backends flag"
