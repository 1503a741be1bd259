"""The settings of PyTorch, global or for this thread, that decide which ops a function runs."""

from collections.abc import Callable, Collection
from operator import call
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.compat.settings import FLAGS_BY_WORD, GENERAL_FLAGS
from fusewright.frontend.jit.obstacle import Refused, Remedy

# One guard for each combination of settings seen so far. There are few, and they compare by identity.
_guards: list[Any] = []


class Modes(NamedTuple):
    guard: Any
    inference: bool
    default_devices: tuple[torch.device, ...]
    backends: str


def _current_card() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def flags_for(names: Collection[str], devices: Collection[str]) -> tuple[Callable[[], Any], ...]:
    """The getters of the flags that bear on the ops and functions with these names, on these types of device."""
    general = [flag for device in sorted(devices) for flag in GENERAL_FLAGS.get(device, ())]
    text = " ".join(names)
    special = [flag for words, flags in FLAGS_BY_WORD.items() if any(word in text for word in words) for flag in flags]
    return (*general, *special, *[_current_card] * ("cuda" in devices))


ALL_FLAGS = flags_for([word for words in FLAGS_BY_WORD for word in words], GENERAL_FLAGS)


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
    return Modes(guard, torch.is_inference_mode_enabled(), devices, str([*map(call, ALL_FLAGS)]))


def mode_difference(old: Modes) -> str:
    """How the present settings differ from these."""
    return old.guard.reason().strip() or "inference mode, the default device or a torch.backends flag"
