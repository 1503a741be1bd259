"""A vendor's `Plugin` as the `Device` that fusion and the runtime see."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

from fusewright.devices.bound import BoundLaunch
from fusewright.devices.plugin import Code, Function, Plugin
from fusewright.devices.protocol import Device, Toolchain
from fusewright.errors import FusewrightError
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.heuristics import GENERATED
from fusewright.ir.graph import Node, View, new_nodes
from fusewright.options import op_name
from fusewright.plan.assumptions import Assumptions, Refusal
from fusewright.plan.convolutions import Preferences
from fusewright.plan.target import Offer, Question

# Addressing, copying and masking need these, so every scheduler generates them.
BASIC_KINDS = frozenset({"number", "size", "position", "inside", "load", "store", "cast", "where", "bitwise_and"})
_BASIC_NODES = {"empty", "full", "iota", "concat", "either", "call", "result"}
# Marks the name of a function that is the plug-in's, and not a borrowed one.
_OWN = "plugin_"
# No more than an arena gives, and no less than Fusewright's own kernels assume.
MAX_ALIGNMENT, BORROWED_ALIGNMENT = 256, 16


def name_of(plugin: Plugin) -> str:
    return f"{type(plugin).__module__}.{type(plugin).__qualname__}"


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FusewrightError(f"The device plug-in {name} failed: {type(error).__name__}: {error}") from error


def validate(plugin: Plugin) -> None:
    least = BORROWED_ALIGNMENT if plugin.borrows else 1
    if plugin.alignment not in range(least, MAX_ALIGNMENT + 1) or plugin.alignment & (plugin.alignment - 1):
        raise ValueError(f"alignment must be a power of two from {least} to {MAX_ALIGNMENT}, not {plugin.alignment!r}")
    if plugin.borrows not in (None, "cpu", "cuda"):
        raise ValueError(f"borrows must be 'cpu', 'cuda' or None, not {plugin.borrows!r}")
    for field in ("schedulers", "primitives", "dtypes", "fallback_ops", "skip_layout_checks"):
        if isinstance(given := getattr(plugin, field), str) or not hasattr(given, "__len__"):
            raise TypeError(f"{field} must be a list, not {given!r}")
    for op in (*plugin.fallback_ops, *plugin.skip_layout_checks):
        op_name(op)


def _primitives(node: Node) -> list[str]:
    """The kinds of op that a node becomes in a kernel."""
    if node.op == "scatter":
        dims, fold, _ = node.indexing
        check = "masked_store" if node.indexing.skips else "checked"
        return [check] * bool(dims) + ([_accumulation(fold)] if fold else [])
    return [] if node.op in _BASIC_NODES else ["checked" if node.op == "gather" else node.op]


def _accumulation(fold: str) -> str:
    return "accumulate" if fold == "sum" else f"accumulate_{fold}"


class _Own(NamedTuple):
    function: Function


class _Toolchain:
    def __init__(self, plugin: Plugin, base: Device | None) -> None:
        self.plugin, self.base = plugin, base

    @property
    def identity(self) -> str:
        plugin = self.plugin
        listed = sorted(map(str, (*plugin.primitives, *plugin.dtypes, *map(op_name, plugin.fallback_ops))))
        borrowed = self.base and self.base.toolchain.identity
        return repr((name_of(plugin), plugin.version, plugin.alignment, listed, borrowed))

    def compile(self, source: str, name: str) -> bytes:
        if self.base and not name.startswith(_OWN):
            return self.base.toolchain.compile(source, name)
        with blaming(name_of(self.plugin)):
            return bytes(self.plugin.compile(source, name.removeprefix(_OWN)))

    def load(self, binary: bytes, name: str) -> Any:
        if self.base and not name.startswith(_OWN):
            return self.base.toolchain.load(binary, name)
        with blaming(name_of(self.plugin)):
            return _Own(self.plugin.load(binary, name.removeprefix(_OWN)))


class Adapter:
    """`base` is the device whose schedulers are borrowed."""

    def __init__(self, plugin: Plugin, where: torch.device, base: Device | None) -> None:
        self.plugin, self.where, self.base = plugin, where, base
        self.toolchain: Toolchain = _Toolchain(plugin, base)
        self.support = base.support if base else ()
        self.uses_arena = base.uses_arena if base else True
        # Nothing says that a plug-in's own launches can be recorded.
        self.graphs = base.graphs if base and not plugin.schedulers else None
        self._fallback_ops = set(map(op_name, plugin.fallback_ops))

    def veto(self, ops: Iterable[Any], roots: Iterable[Node], dtypes: Iterable[torch.dtype]) -> str | None:
        """Why an op is left to PyTorch, given its forms, the results of its rule and its tensors' dtypes."""
        if self._fallback_ops.intersection(map(op_name, ops)):
            return "its device always leaves it to PyTorch"
        if self.base:
            return None
        nodes = new_nodes(roots)
        kinds = [kind for node in nodes for kind in _primitives(node)]
        lacking = self._lacking(kinds, [*dtypes, *(node.dtype for node in nodes)])
        return lacking and f"its device does not generate {lacking}"

    def _lacking(self, kinds: Iterable[str], dtypes: Iterable[torch.dtype]) -> str | None:
        unknown = [kind for kind in kinds if kind not in BASIC_KINDS and kind not in self.plugin.primitives]
        return next(map(str, (*unknown, *(dtype for dtype in dtypes if dtype not in self.plugin.dtypes))), None)

    def offer(self, question: Question) -> Offer | Refusal:
        batch, m, n, k = question.sizes.values()
        with blaming(name_of(self.plugin)):
            generates = self.plugin.generates_product(batch, m, n, k, question.dtype)
        if generates is None and self.base:
            return self.base.offer(question)
        return Offer("plug-in", [GENERATED]) if generates else Refusal("its device does not generate this product")

    def attends(self, attention: Node, sizes: Assumptions) -> Refusal | None:
        return self.base.attends(attention, sizes) if self.base else Refusal("its device does not generate attention")

    def convolves(self, x: View, weight: View) -> Preferences:
        return self.base.convolves(x, weight) if self.base and self.where.type == self.plugin.borrows else Preferences()

    def splits(self, outputs: int, length: int, contiguous: bool) -> int:
        with blaming(name_of(self.plugin)):
            parts = self.plugin.splits(outputs, length, contiguous)
        return parts or (self.base.splits(outputs, length, contiguous) if self.base else 1)

    def takes_prologue(self, product: Node, side: int) -> bool:
        return not self.base or self.base.takes_prologue(product, side)

    def pack(self, kernel: Kernel) -> str | None:
        return self.base.pack(kernel) if self.base and not self.plugin.schedulers else None

    def schedule(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch]:
        kernel, plugin, reasons = kernels[0], self.plugin, []
        kinds = [_accumulation(op.attr.fold) if op.kind == "accumulate" else op.kind for op in kernel.ops]
        kinds += ["masked_store" for at in kernel.stores if kernel.ops[at].mask is not None]
        is_borrowed = self.base and self._lacking(kinds, [op.dtype for op in kernel.ops])
        with blaming(name_of(plugin)):
            for scheduler in () if is_borrowed else plugin.schedulers:
                answer = scheduler(kernel, sizes)
                if isinstance(answer, Code):
                    label = getattr(scheduler, "__name__", type(scheduler).__name__)
                    pointers = tuple((0, buffer) for buffer in range(len(kernel.buffers)))
                    name, source, values, grid = answer
                    return [Launch(label, _OWN + name, source, pointers, tuple(values), tuple(grid))]
                if not isinstance(answer, Refusal):
                    raise TypeError(f"a scheduler must return a Code or a Refusal, not {answer!r}")
                reasons.append(answer.reason)
            if not self.base:
                raise ValueError(f"no scheduler takes the kernel of {', '.join(kernel.sources)}: {'; '.join(reasons)}")
        return self.base.schedule(kernels, sizes)

    def launcher(self, launches: Sequence[BoundLaunch], support: Sequence[Any]) -> Callable[..., None]:
        starts: list[Callable[..., None]] = []
        for is_own, (first, *rest) in groupby(launches, lambda launch: isinstance(launch.function, _Own)):
            if self.base and not is_own:
                starts.append(self.base.launcher([first._replace(first=True), *rest], support))
            else:
                starts += [partial(_start, launch) for launch in (first, *rest)]

        def start_all(*addresses: int) -> None:
            for start in starts:
                start(*addresses)

        return start_all

    def allocator(self, nbytes: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
        if self.base and self.where.type == self.plugin.borrows:
            return self.base.allocator(nbytes)
        return lambda sizes, strides, dtype: torch.empty_strided(sizes, strides, dtype=dtype, device=self.where)


def _start(launch: BoundLaunch, *addresses: int) -> None:
    pointers = [addresses[which] + offset for which, offset in launch.pointers]
    launch.function.function(pointers, launch.values, launch.geometry)
