"""A Fusewright device plug-in that generates Triton. It uses only the public names of `fusewright.devices`."""

import hashlib
import linecache
from collections.abc import Sequence

import torch
import triton

from fusewright.devices import Plugin
from fusewright_triton.body import PRIMITIVES, TYPES
from fusewright_triton.schedulers import pointwise, reduction, row

# A reduction is split until it has about this many programs, each of which keeps this many elements.
WANTED_PROGRAMS, MIN_PART_ELEMENTS = 512, 16384


class TritonPlugin(Plugin):
    schedulers = (pointwise, row, reduction)
    primitives = PRIMITIVES
    dtypes = tuple(TYPES)
    version = "1"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        if (device.type == "cpu") != triton.knobs.runtime.interpret:
            raise ValueError("set TRITON_INTERPRET=1 for the CPU and for no other device, before Triton is imported")

    def splits(self, outputs: int, length: int, contiguous: bool) -> int:
        return max(min(WANTED_PROGRAMS // max(outputs, 1), length // MIN_PART_ELEMENTS), 1)

    def generates_product(self, batch: int, m: int, n: int, k: int, dtype: torch.dtype) -> bool:
        """With one row a product is a reduction like any other. More need `tl.dot`, or the vendor's library."""
        return m == 1

    def load(self, binary: bytes, name: str):
        # Triton reads a kernel's source through `inspect`, and compiles it at its first launch.
        source, file = binary.decode(), f"<{name} {hashlib.sha256(binary).hexdigest()[:16]}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        scope = {"__name__": name}
        exec(compile(source, file, "exec"), scope)

        def launch(addresses: Sequence[int], values: Sequence[int], grid: Sequence[int]) -> None:
            if all(grid):
                with torch.accelerator.device_index(self.device.index):
                    # Eager rounds a product before it adds to it.
                    scope[name][tuple(grid)](*addresses, *values, enable_fp_fusion=False)

        return launch
