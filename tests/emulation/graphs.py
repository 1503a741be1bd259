"""A stand-in for CUDA graphs on the CPU, as strict as the real ones.

Nothing runs while a graph is recorded. A graph holds addresses and no tensors, and the memory that was allocated
during its recording is spoiled before any other graph runs, since all graphs of a stream share it.
"""

import ctypes
import threading
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from fusewright import compat
from fusewright.devices.cpu import CpuDevice
from fusewright.devices.cuda.driver.graph_memory import GraphMemory, recordable

_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _ThisThread(threading.local):
    tape = None  # the graph that it is recording


_this_thread = _ThisThread()


def _by_address(x):
    """A tensor on the same memory that does not keep it alive."""
    storage = x.untyped_storage()
    if not storage.nbytes():
        return x
    raw = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=x.dtype)
    return raw.as_strided(x.shape, x.stride(), x.storage_offset())


class _Tape(compat.DispatchMode):
    """Notes ATen calls in place of running them."""

    def __init__(self, has_pool):
        super().__init__()
        self.steps, self.memory, self._has_pool = [], [], has_pool

    def allocated(self, x):
        assert self._has_pool, "a graph holds memory that the allocator is about to free"
        self.memory.append(x.untyped_storage())
        return x

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if _WAITING_TAGS.intersection(op.tags) or op is torch.ops.aten.histc.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        held = tree_map_only(torch.Tensor, _by_address, (args, kwargs))
        if compat.schema(op).is_mutable:
            self.steps.append(partial(op, *held[0], **held[1]))
            return kwargs.get("out", args[0])
        zeros = tree_map_only(
            torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_(), held
        )
        results = tree_map_only(torch.Tensor, self.allocated, op(*zeros[0], **zeros[1]))
        targets = [_by_address(x) for x in tree_leaves(results)]
        self.steps.append(lambda: [*map(torch.Tensor.copy_, targets, tree_leaves(op(*held[0], **held[1])))])
        return results


class EmulatedGraphs:
    def __init__(self, has_pool):
        self.lock, self.records_calls = threading.Lock(), has_pool
        self._own = GraphMemory(lambda nbytes: compat.EMPTY_STRIDED["cpu"]((nbytes,), (1,), torch.uint8))
        self._latest = None

    def capture(self, work):
        _this_thread.tape = tape = _Tape(self.records_calls)
        try:
            with self._own.lent() as blocks, tape:
                work()
        except RuntimeError:
            return None
        finally:
            _this_thread.tape = None
        tape.memory += [block.untyped_storage() for block in blocks]
        return _Replay(self, tape)

    def copy(self, target, source, nbytes):
        ctypes.memmove(target, source, nbytes)


class _Replay:
    def __init__(self, graphs, tape):
        self._graphs, self._tape = graphs, tape

    def __call__(self):
        latest, self._graphs._latest = self._graphs._latest, self._tape
        own = {storage.data_ptr() for storage in self._tape.memory}
        for storage in latest.memory if latest else ():
            if storage.data_ptr() not in own:
                storage.fill_(0xFF)
        for step in self._tape.steps:
            step()


class ReplayingCpu(CpuDevice):
    """Without `has_pool` it is like a GPU whose allocator is `cudaMallocAsync` or a pluggable one."""

    def __init__(self, has_pool=True):
        super().__init__()
        graphs, self._has_pool = EmulatedGraphs(has_pool), has_pool
        self.graphs = lambda: graphs if _this_thread.tape is None else None

    def launcher(self, launches, support):
        run = super().launcher(launches, support)

        def run_or_record(*addresses):
            if _this_thread.tape is None:
                run(*addresses)
            else:
                _this_thread.tape.steps.append(partial(run, *addresses))

        return run_or_record

    def allocator(self, nbytes):
        allocate = super().allocator(nbytes)

        def from_pool(*described):
            tape = _this_thread.tape
            return allocate(*described) if tape is None else tape.allocated(allocate(*described))

        return from_pool if self._has_pool else recordable(from_pool, nbytes)
