"""How a launch is spread over its device. The Python host and the native host both follow every field."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.ir.sizes import FUNCTIONS, Expr, Shape, Size


class TensorMap(NamedTuple):
    """What Hopper's copy engine knows of a tensor: three dimensions of 16-bit elements, the first one contiguous."""

    pointer: int  # which of the launch's pointers the tensor lies behind
    offset: Size  # this and the strides are in elements, and multiples of 8
    width: Size
    height: Size
    batches: Size
    stride: Size
    batch_stride: Size
    box_width: Size
    box_height: Size
    swizzled: int  # 1 if a box lies in shared memory as `wgmma` reads it


class Grid(NamedTuple):
    """A launch on CUDA. It is skipped if it has no blocks."""

    blocks: Size
    threads: int  # in each block
    cluster: int = 1  # blocks in each cluster
    shared_bytes: Size = 0  # of dynamic shared memory, for each block
    # The percentage of a multiprocessor's L1 and shared memory that should be shared memory, or None to let the driver
    # choose. The driver keeps it with the function, so all launches of one source must agree.
    carve_out: int | None = None
    # Whether the kernel may start while any earlier kernel still runs, and not only one of its own program. It takes
    # one more value after the launch's own. That is 0 if the earlier kernel may write its constants: it must then wait.
    starts_early: bool = False
    maps: tuple[TensorMap, ...] = ()  # encoded at each launch, at the end of the kernel's argument


class Tasks(NamedTuple):
    """A launch on the CPU. It is skipped if it has no tasks."""

    tasks: Size
    work: Size  # in the units of `Elementwise.cost`; it decides how many threads are woken
    workspace_bytes: Size = 0  # for each thread


# The launch of a plug-in's own kernel has the plain sizes that the plug-in gave as its grid.
Geometry = Grid | Tasks | Shape


def record_evaluator(tree: Any, symbols: Sequence[Expr]) -> Callable[..., Any]:
    """Like `sizes.evaluator`, for nested tuples that may hold the records above, which keep their types."""
    names: dict[str, Any] = {**FUNCTIONS, "new": tuple.__new__}

    def named(constant: Any) -> str:
        names[name := f"constant{len(names)}"] = constant
        return name

    def varies(item: Any) -> bool:
        return any(map(varies, item)) if isinstance(item, tuple) else isinstance(item, Expr)

    def text(item: Any) -> str:
        if not isinstance(item, tuple):
            return repr(item)
        if not varies(item):
            return named(item)
        fields = f"({', '.join(map(text, item))},)"
        return fields if type(item) is tuple else f"new({named(type(item))}, {fields})"

    if not varies(tree):
        return lambda *values: tree
    return eval(f"lambda {', '.join(map(str, symbols))}: {text(tree)}", names)
