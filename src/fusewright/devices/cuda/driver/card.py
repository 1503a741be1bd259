"""One GPU: what it has, and how to load kernels, launch them and allocate on it."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch

from fusewright import compat
from fusewright.compat.allocator import has_private_pools
from fusewright.devices.bound import BoundLaunch
from fusewright.devices.cuda.driver.context import DriverContext, check
from fusewright.devices.cuda.driver.graph_memory import Allocator, recordable
from fusewright.devices.cuda.driver.graphs import CurrentGraphs
from fusewright.devices.cuda.driver.launcher import CudaFunction, launcher
from fusewright.devices.cuda.driver.nvrtc import Compiler
from fusewright.devices.protocol import Graphs, Toolchain

# The driver tells how large a cluster may be only for a given kernel. This one stands for all.
_PROBE, _PROBE_THREADS = "fw_probe", 1024


class CardToolchain:
    """NVRTC is loaded only when something is compiled, so a saved program runs without it."""

    def __init__(self, context: DriverContext, capability: tuple[int, int], shared_memory: int) -> None:
        self._context, self._capability = context, capability
        self._shared_memory = shared_memory
        self._has_clusters = bool(context.attribute("CLUSTER_LAUNCH"))

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self._capability)

    @property
    def identity(self) -> str:
        return self._compiler.identity

    def compile(self, source: str, name: str) -> bytes:
        return self._compiler.compile(source, name)

    def load(self, binary: bytes, name: str) -> CudaFunction:
        """The module is never unloaded, because a captured graph may outlive whatever refers to its kernels."""
        api = self._context.api
        attribute = api.CUfunction_attribute
        with self._context.current(), self._context.outside_captures():
            module = check(api.cuModuleLoadData, binary)
            handle = check(api.cuModuleGetFunction, module, name.encode())
            spare = self._shared_memory - check(
                api.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
            )
            check(api.cuFuncSetAttribute, handle, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spare)
            if self._has_clusters:
                check(api.cuFuncSetAttribute, handle, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
        return CudaFunction(name, handle)


class Card:
    """A kernel is `extern "C" __global__ void name(const __grid_constant__ Args a)`.

    `Args` is the launch's pointers and then its values, eight bytes each, and then any tensor maps of its `Grid`.
    """

    uses_arena = True

    def __init__(self, index: int) -> None:
        self._context = context = DriverContext(index)
        self.name: str = check(context.api.cuDeviceGetName, 256, context.device).partition(b"\0")[0].decode()
        self.capability = (context.attribute("COMPUTE_CAPABILITY_MAJOR"), context.attribute("COMPUTE_CAPABILITY_MINOR"))
        self.multiprocessors = context.attribute("MULTIPROCESSOR_COUNT")
        self.shared_memory = context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")  # static and dynamic, in bytes
        self.toolchain: Toolchain = CardToolchain(context, self.capability, self.shared_memory)
        torch.cuda.init()  # the shortcuts to PyTorch's streams and allocator do not do this themselves
        self._has_pools = has_private_pools()
        self.graphs: Callable[[], Graphs | None] | None = CurrentGraphs(context, self._has_pools)

    @cached_property
    def largest_cluster(self) -> int:
        """The most blocks that any kernel may have in a cluster, as a power of two. A MIG slice allows fewer."""
        if not self._context.attribute("CLUSTER_LAUNCH"):
            return 1
        probe = self.toolchain.load(
            self.toolchain.compile(f'extern "C" __global__ void {_PROBE}() {{}}', _PROBE), _PROBE
        )
        # With all the shared memory, each block needs a multiprocessor to itself.
        blocks = self.largest_cluster_of(probe, _PROBE_THREADS, self.shared_memory)
        return 1 << max(blocks.bit_length() - 1, 0)

    def largest_cluster_of(self, function: CudaFunction, threads: int, shared_bytes: int) -> int:
        """The most blocks of this kernel that fit in a cluster."""
        api = self._context.api
        config = api.CUlaunchConfig()
        config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.blockDimX, config.sharedMemBytes = threads, shared_bytes
        with self._context.current(), self._context.outside_captures():
            return check(api.cuOccupancyMaxPotentialClusterSize, function.handle, config)

    def launcher(self, launches: Sequence[BoundLaunch], support: Sequence[object] = ()) -> Callable[..., None]:
        """A function of addresses that starts the launches on PyTorch's current stream for this card."""
        return launcher(self._context, launches, dependent_launch=self.capability >= (9, 0))

    def allocator(self, nbytes: int) -> Allocator:
        return self._allocate if self._has_pools else recordable(self._allocate, nbytes)

    @cached_property
    def _allocate(self) -> Allocator:
        empty, index = compat.EMPTY_STRIDED["cuda"], self._context.index
        if torch.cuda.device_count() == 1:
            return empty

        def allocate(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            if compat.current_cuda_index() == index:
                return empty(sizes, strides, dtype)
            with torch.cuda.device(index):
                return empty(sizes, strides, dtype)

        return allocate
