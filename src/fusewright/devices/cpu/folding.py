"""What the schedulers of reductions share."""

from collections.abc import Sequence

from fusewright.devices.cpu.function import Function
from fusewright.devices.render import held_type
from fusewright.fusion.kernel import Kernel, Op


def fold_type(op: Op) -> str:
    return f"fw::{'sum' if op.kind == 'matmul' else op.kind}<{held_type(op.dtype)}>"


def fold_operands(kernel: Kernel, folds: Sequence[int]) -> list[int]:
    return [arg for fold in folds for arg in kernel.ops[fold].args]


def term(f: Function, fold: int) -> str:
    """What a point adds to the fold."""
    return " * ".join(f.names[arg] if f.lanes is None else f.vector(arg) for arg in f.kernel.ops[fold].args)


def inner_axes(kernel: Kernel) -> range:
    return range(len(kernel.outer), len(kernel.extents))


def split_stores(kernel: Kernel) -> tuple[list[int], list[int]]:
    """The stores at each point, and those at each outer point."""
    inner = [store for store in kernel.stores if kernel.is_inner(store)]
    return inner, [store for store in kernel.stores if store not in inner]


def contiguous_accesses(kernel: Kernel, axis: int) -> int:
    """How many loads and stores within a row are contiguous along the axis. One that repeats counts for less."""
    accesses = [position for position in kernel.find("load", "store") if kernel.is_inner(position)]
    return sum(len(kernel.axes[p]) ** 2 for p in accesses if kernel.ops[p].attr.place.strides[axis] == 1)
