"""A stand-in for `Card` that works on CPU tensors."""

import ctypes
import random
import struct
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusewright import compat
from fusewright.devices.bound import BoundLaunch
from fusewright.devices.cuda.driver.graph_memory import Allocator
from fusewright.devices.cuda.driver.launcher import MAX_ARGUMENT_BYTES
from fusewright.devices.cuda.driver.tensor_maps import MAP_ALIGNMENT, MAP_BYTES
from tests.emulation.toolchain import ALL_TARGETS, SANITIZED, EmulatedToolchain, machine

_ONE_LAUNCH_AT_A_TIME = threading.Lock()


class Model(NamedTuple):
    """The limits of a real card, from the CUDA programming guide's table of compute capabilities."""

    shared_kib: int  # for a block, static and dynamic together
    static_kib: int  # only the targets that end in "a" have more than 48, and sm_90a is the one that we compile for
    largest_cluster: int


MODELS = {
    (8, 0): Model(163, 48, 1),  # A100
    (8, 6): Model(99, 48, 1),  # RTX 30, A10
    (8, 9): Model(99, 48, 1),  # RTX 40, L4
    (9, 0): Model(227, 227, 16),  # H100
    (10, 0): Model(227, 48, 16),  # B200
    (12, 0): Model(99, 48, 8),  # RTX 50
}


class EmulatedCard:
    """`nvrtc` also compiles each source with NVRTC: for the capabilities given, or if True for one of each family."""

    uses_arena = False
    graphs = None

    def __init__(
        self,
        capability: tuple[int, int] = (9, 0),
        multiprocessors: int = 4,
        shared_memory: int | None = None,
        nvrtc: bool | Sequence[tuple[int, int]] = False,
        seed: int = 0,
        largest_cluster: int | None = None,
    ) -> None:
        self.name = f"emulated sm_{capability[0]}{capability[1]}"
        self.capability = capability
        self.largest_cluster = largest_cluster or MODELS[capability].largest_cluster
        self.multiprocessors = multiprocessors
        self.shared_memory = shared_memory or 1024 * MODELS[capability].shared_kib
        self.toolchain = EmulatedToolchain(capability, ALL_TARGETS if nvrtc is True else tuple(nvrtc or ()))
        self._orders = random.Random(seed)

    def largest_cluster_of(self, function: object, threads: int, shared_bytes: int) -> int:
        return self.largest_cluster

    def launcher(self, launches: Sequence[BoundLaunch], support: Sequence[object] = ()) -> Callable[..., None]:
        launches = [launch for launch in launches if launch.geometry.blocks]
        for launch in launches:
            self._check(launch)

        def run(*addresses: int) -> None:
            for function, pointers, values, grid, first in launches:
                if grid.starts_early:
                    values = (*values, not first or self.capability < (9, 0))
                moved = [addresses[which] + offset for which, offset in pointers]
                argument = struct.pack(f"={len(moved)}Q{len(values)}q", *moved, *values)
                if maps := grid.maps:
                    argument += bytes(-len(argument) % MAP_ALIGNMENT)
                    argument += b"".join(struct.pack("=Q9q48x", moved[spec.pointer], *spec[1:]) for spec in maps)
                memory = ctypes.create_string_buffer(len(argument) + MAP_ALIGNMENT)
                start = ctypes.addressof(memory) + -ctypes.addressof(memory) % MAP_ALIGNMENT
                ctypes.memmove(start, argument, len(argument))
                with _ONE_LAUNCH_AT_A_TIME:
                    seed = self._orders.getrandbits(64)
                    error = machine().launch(ctypes.byref(function.entry), start, *grid[:4], not first, seed)
                if error:
                    raise RuntimeError(f"{function.name}: {error.decode()}")

        return run

    def allocator(self, nbytes: int) -> Allocator:
        def allocate(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            tensor = compat.EMPTY_STRIDED["cpu"](sizes, strides, dtype)
            # So that an element that no kernel writes is not right by luck.
            ctypes.memset(tensor.data_ptr(), 0xFF, tensor.untyped_storage().nbytes())
            return tensor

        return allocate

    def _check(self, launch: BoundLaunch) -> None:
        """Refuse what the driver would refuse, and an argument that differs in size from the kernel's."""
        blocks, threads, cluster, dynamic, carve_out, starts_early, maps = launch.geometry
        entry = launch.function.entry
        static = 0 if SANITIZED else entry.shared_end - entry.shared_begin  # red zones would count too
        given = 8 * (len(launch.pointers) + len(launch.values) + starts_early)
        given += -given % MAP_ALIGNMENT + MAP_BYTES * len(maps) if maps else 0
        rules = {
            "a grid has 1 to 2^31 - 1 blocks": 0 < blocks < 2**31,
            "a block has 1 to 1024 threads": 0 < threads <= 1024,
            "the cluster is too large": cluster <= self.largest_cluster,
            "the cluster must divide the grid": cluster > 0 and blocks % cluster == 0,
            "a carve-out is a percentage": carve_out is None or 0 <= carve_out <= 100,
            "too much static shared memory": static <= 1024 * MODELS[self.capability].static_kib,
            "too much shared memory": dynamic >= 0 and static + dynamic <= self.shared_memory,
            f"the kernel takes {entry.argument_bytes} bytes, not {given}": given == entry.argument_bytes,
            "too many arguments": given <= MAX_ARGUMENT_BYTES,
        }
        for rule, holds in rules.items():
            if not holds:
                raise RuntimeError(f"{launch.function.name} cannot be launched as {launch.geometry}: {rule}")
