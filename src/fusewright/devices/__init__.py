"""Devices. The names in `__all__` are the public way to add one, and docs/devices.md describes them.

Inside, `plugin_for` gives the facts about any device, and `device_for` its code generator.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from fusewright.devices.adapter import Adapter, blaming, validate
from fusewright.devices.plugin import Code, Plugin
from fusewright.devices.protocol import Device
from fusewright.errors import FusewrightError
from fusewright.fusion.kernel import Kernel, Op
from fusewright.plan.assumptions import Assumptions, Refusal

__all__ = ["Assumptions", "Code", "Kernel", "Op", "Plugin", "Refusal", "use"]

ENTRY_POINTS = "fusewright.devices"
_Factory = Callable[[torch.device], Plugin]

_chosen: dict[str, tuple[str, _Factory] | None] = {}  # by type of device, with a name for errors
_plugins: dict[torch.device, Plugin] = {}
_devices: dict[torch.device, Device | None] = {}


class _BuiltIn(Plugin):
    dispatches_fallbacks = False

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.borrows = device.type


def use(plugin: str | _Factory, device: str | torch.device) -> AbstractContextManager[object]:
    """Programs that are compiled from now on use a plug-in, or the entry point of that name, for this type of device.

    In a `with` statement the choice ends with the block.
    """
    kind = torch.device(device).type
    if not isinstance(plugin, str):
        found = getattr(plugin, "__qualname__", repr(plugin)), plugin
    elif not (found := _installed(plugin)):  # type: ignore[assignment]
        from importlib.metadata import entry_points

        names = ", ".join(sorted(entry_points(group=ENTRY_POINTS).names)) or "none"
        raise ValueError(f"No device plug-in {plugin!r} is installed. The installed ones are: {names}.")
    undo = ExitStack()
    for table in (_plugins, _devices):
        undo.callback(table.update, {where: table.pop(where) for where in list(table) if where.type == kind})  # type: ignore[arg-type]
    undo.callback(_choose, kind, _chosen.get(kind))
    _choose(kind, found)
    return undo


def _choose(kind: str, choice: tuple[str, _Factory] | None) -> None:
    _chosen[kind] = choice
    for table in (_plugins, _devices):
        for where in [where for where in table if where.type == kind]:
            del table[where]


def _installed(name: str) -> tuple[str, _Factory] | None:
    from importlib.metadata import entry_points

    points = [point for point in entry_points(group=ENTRY_POINTS) if point.name.lower() == name.strip().lower()]
    labels = [f"{point.name} = {point.value} (of {point.dist and point.dist.name})" for point in points]
    if len(points) > 1:
        raise FusewrightError(f"Several device plug-ins have one name: {' and '.join(labels)}. Uninstall all but one.")
    if not points:
        return None
    with blaming(labels[0]):
        return labels[0], points[0].load()


def plugin_for(device: torch.device) -> Plugin:
    """Installing a package never changes a device that Fusewright generates code for. Only `use` does."""
    if device not in _plugins:
        is_ours = device.type == "cpu" or (device.type == "cuda" and torch.version.hip is None)
        found = _chosen.get(device.type) or (None if is_ours else _installed(device.type))
        _plugins.setdefault(device, _made(*found, device) if found else (_BuiltIn if is_ours else Plugin)(device))
    return _plugins[device]


def _made(name: str, factory: _Factory, device: torch.device) -> Plugin:
    with blaming(name):
        if not isinstance(plugin := factory(device), Plugin):
            raise TypeError(f"it must give a fusewright.devices.Plugin, not {plugin!r}")
        validate(plugin)
    return plugin


def device_for(device: torch.device) -> Device | None:
    """None if no code is generated for this kind of device."""
    if device not in _devices:
        _devices.setdefault(device, _create(device))
    return _devices[device]


def _create(device: torch.device) -> Device | None:
    plugin = plugin_for(device)
    base: Device | None = None
    if plugin.borrows == "cpu":
        from fusewright.devices.cpu import CpuDevice

        base = CpuDevice()
    elif plugin.borrows == "cuda":
        from fusewright.devices.cuda.device import CudaDevice
        from fusewright.devices.cuda.driver.card import Card

        base = CudaDevice(Card(device.index))
    return base if isinstance(plugin, _BuiltIn) or not (base or plugin.schedulers) else Adapter(plugin, device, base)


@contextmanager
def override(device: torch.device, replacement: Device | None) -> Iterator[None]:
    """Programs built meanwhile use `replacement` for tensors on `device`. Tests emulate CUDA this way."""
    original = device_for(device)
    _devices[device] = replacement
    try:
        yield
    finally:
        _devices[device] = original
