"""A card for which kernels are scheduled and compiled by NVRTC, and never run."""

import struct

import torch

from fusewright import devices
from fusewright.devices.cuda.device import CudaDevice
from fusewright.devices.cuda.driver.nvrtc import Compiler
from tests.emulation.card import MODELS
from tests.support import compiled_trace

MULTIPROCESSORS = {(8, 0): 108, (8, 6): 84, (8, 9): 128, (9, 0): 132, (10, 0): 148, (12, 0): 170}


class OfflineCard:
    uses_arena, graphs, launcher, allocator = True, None, None, None

    def __init__(self, capability):
        self.capability, self.multiprocessors = capability, MULTIPROCESSORS[capability]
        self.shared_memory = 1024 * MODELS[capability].shared_kib
        self.largest_cluster = MODELS[capability].largest_cluster
        self.toolchain = Compiler(capability)

    def compile(self, fn, *args):
        """Gives the launches of `fn`, after compiling each and holding it to the card's limits."""
        with devices.override(torch.device("cpu"), CudaDevice(self)):
            runners = compiled_trace(fn, *args)[0].latest.runners
            runs = [run for runner in runners for run in runner.schedules((), frozenset())]
        launches = [launch for run in runs for schedule in run for launch in schedule.launches]
        for launch in {launch.source: launch for launch in launches}.values():
            static = _section_bytes(self.toolchain.compile(launch.source, launch.name), f".nv.shared.{launch.name}")
            # From sm_90 on, the section begins with a kibibyte that the system keeps beside the block's allowance.
            static -= 1024 if static and self.capability >= (9, 0) else 0
            assert static + launch.geometry.shared_bytes <= self.shared_memory, launch.parameters
            assert launch.geometry.cluster <= self.largest_cluster, launch.parameters
        return launches


def _section_bytes(elf, name):
    (table,), (step, count, names) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<3H", elf, 58)
    sections = [struct.unpack_from("<I20x2Q", elf, table + number * step) for number in range(count)]
    return sum(size for at, _, size in sections if elf.startswith(f"{name}\0".encode(), sections[names][1] + at))
