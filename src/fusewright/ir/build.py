"""Values with operators, for writing graphs as one writes tensor code.

Nothing here promotes types: operands share one dtype, and a Python number or a size takes that dtype. Sizes broadcast.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from fusewright.errors import Unsupported
from fusewright.ir.graph import Attribute, Fallback, Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import COMPARISONS, Indexed, Indexing, compute_type, identity
from fusewright.ir.sizes import Expr, Shape, Size

Number: TypeAlias = bool | int | float | Expr


def _operator(op: str, swap: bool = False) -> Callable[[Value, Value | Number], Value]:
    return lambda a, b: elementwise(op, b, a) if swap else elementwise(op, a, b)


class Value(View):
    """A view with the operators of a tensor. `==` stays structural: use `eq` and `ne`."""

    __slots__ = ()

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def ndim(self) -> int:
        return len(self.layout.sizes)

    @property
    def numel(self) -> Size:
        return self.layout.numel

    @property
    def device(self) -> torch.device:
        return self.node.device

    def restride(self, sizes: Sequence[Size], strides: Sequence[Size], shift: Size = 0) -> Value:
        return Value(self.node, Layout(tuple(sizes), tuple(strides), self.layout.offset + shift), self.dtype)

    def expand(self, sizes: Sequence[Size]) -> Value:
        if self.sizes == tuple(sizes):
            return self
        padding = len(sizes) - self.ndim
        own = zip(self.sizes, self.strides, sizes[padding:], strict=True)
        strides = [stride if size != 1 or wanted == 1 else 0 for size, stride, wanted in own]
        return self.restride(sizes, [0] * padding + strides)

    def permute(self, dims: Sequence[int]) -> Value:
        return self.restride([self.sizes[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def narrow(self, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
        """`length` elements from `start` on. A negative step may feed kernels, but not fallbacks."""
        sizes, strides = list(self.sizes), list(self.strides)
        sizes[dim], strides[dim] = length, strides[dim] * step
        return self.restride(sizes, strides, start * self.strides[dim])

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.ndim + 1
        return self.restride((*self.sizes[:dim], 1, *self.sizes[dim:]), (*self.strides[:dim], 0, *self.strides[dim:]))

    def squeeze(self, dims: Sequence[int]) -> Value:
        """Element 0 along each of `dims`."""
        dropped = {dim % self.ndim for dim in dims}
        return self.permute([dim for dim in range(self.ndim) if dim not in dropped])

    def unflatten(self, dim: int, sizes: Sequence[Size]) -> Value:
        dim %= self.ndim
        steps = [step * self.strides[dim] for step in Layout.dense(sizes).strides]
        return self.restride(
            (*self.sizes[:dim], *sizes, *self.sizes[dim + 1 :]), (*self.strides[:dim], *steps, *self.strides[dim + 1 :])
        )

    def reshape(self, sizes: Sequence[Size]) -> Value:
        dense = Layout.dense(self.sizes)
        source = self if self.layout.same_elements(dense._replace(offset=self.layout.offset)) else self.copy(dense)
        return source.restride(sizes, Layout.dense(sizes).strides)

    def copy(self, layout: Layout | None = None, dtype: torch.dtype | None = None) -> Value:
        """A buffer of its own. The copy costs nothing where it is fused."""
        layout = layout or Layout.dense(self.sizes, self.layout.order)
        return make("cast", [self.expand(layout.sizes)], None, dtype or self.dtype, layout, self.device)

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.copy(dtype=dtype)

    def to_compute_type(self) -> Value:
        return self.to(compute_type(self.dtype))

    def sum(self, *dims: int) -> Value:
        return reduce("sum", self, dims)

    def amax(self, *dims: int) -> Value:
        return reduce("amax", self, dims)

    def amin(self, *dims: int) -> Value:
        return reduce("amin", self, dims)

    __add__, __radd__ = _operator("add"), _operator("add", True)  # type: ignore[assignment]
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)  # type: ignore[assignment]
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)  # type: ignore[assignment]
    __le__, __ge__ = _operator("le"), _operator("le", True)  # type: ignore[assignment]
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __invert__(self) -> Value:
        return elementwise("bitwise_not", self)

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth; compare it with None")


def make(
    op: str, args: Sequence[View], attr: Attribute, dtype: torch.dtype, layout: Layout, device: torch.device
) -> Value:
    return Value(Node(op, tuple(args), attr, dtype, layout, device), layout, dtype)


def rounded(number: bool | int | float, dtype: torch.dtype) -> bool | int | float:
    """`number` as `dtype` holds it."""
    if dtype == torch.bool:
        return bool(number)
    if dtype.is_floating_point:
        exact = dtype == torch.float64 or (number in (0, 1, -1, 2, 0.5))
        return float(number) if exact else torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item()
    low, bits = torch.iinfo(dtype).min, torch.iinfo(dtype).bits
    return (int(number) - low) % (1 << bits) + low


def full(sizes: Sequence[Size], number: Number, dtype: torch.dtype, device: torch.device) -> Value:
    if isinstance(number, Expr):
        return make("full", (), number, torch.int64, Layout((), ()), device).to(dtype).expand(sizes)
    return make("full", (), rounded(number, dtype), dtype, Layout((), ()), device).expand(sizes)


def iota(sizes: Sequence[Size], dim: int, device: torch.device) -> Value:
    """Each element's position along `dim`."""
    line = make("iota", (), None, torch.int64, Layout.dense([sizes[dim]]), device)
    return line.restride(sizes, [int(other == dim % len(sizes)) for other in range(len(sizes))])


def broadcast_sizes(*shapes: Shape) -> Shape:
    sizes: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[dim] == 1:
                sizes[dim] = size
            elif size not in (1, sizes[dim]):
                raise Unsupported(f"sizes {size} and {sizes[dim]} are not known to be equal")
    return tuple(sizes)


def _layout_like(operands: Sequence[Value]) -> Layout:
    """The first operand that repeats nothing decides the order of dimensions."""
    sizes = operands[0].sizes
    for operand in operands:
        if all(stride != 0 or size == 1 for size, stride in zip(sizes, operand.strides, strict=True)):
            return Layout.dense(sizes, operand.layout.order)
    return Layout.dense(sizes)


def elementwise(op: str, *operands: Value | Number) -> Value:
    like = next(operand for operand in reversed(operands) if isinstance(operand, Value))
    values = [x if isinstance(x, Value) else full((), x, like.dtype, like.device) for x in operands]
    sizes = broadcast_sizes(*(value.sizes for value in values))
    values = [value.expand(sizes) for value in values]
    return make(op, values, None, torch.bool if op in COMPARISONS else like.dtype, _layout_like(values), like.device)


def where(condition: Value, a: Value | Number, b: Value | Number) -> Value:
    """At least one of `a` and `b` is a Value."""
    return elementwise("where", condition, a, b)


def reduce(op: str, x: Value, dims: Sequence[int]) -> Value:
    """Reduced dimensions stay, with size 1."""
    dims = sorted({dim % x.ndim for dim in dims if x.ndim and x.sizes[dim] != 1})
    if not dims:
        return x
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.sizes)]
    if any(x.sizes[dim] == 0 for dim in dims):
        return full(sizes, identity(op, x.dtype), x.dtype, x.device)
    return make(op, [x], tuple(dims), x.dtype, Layout.dense(sizes, x.layout.order), x.device)


def scan(op: str, x: Value, dim: int) -> Value:
    if x.ndim == 0 or x.sizes[dim] in (0, 1):
        return x
    return make(op, [x], (dim % x.ndim,), x.dtype, _layout_like([x]), x.device)


def matmul(a: Value, b: Value) -> Value:
    """`[..., M, K] @ [..., K, N]` in the compute type of the operands' one dtype."""
    left, right = a.unsqueeze(-2), b.permute([*range(b.ndim - 2), b.ndim - 1, b.ndim - 2]).unsqueeze(-3)
    sizes = broadcast_sizes(left.sizes, right.sizes)
    if sizes[-1] in (0, 1):
        return (left.to_compute_type() * right.to_compute_type()).sum(-1).squeeze([-1])
    operands, layout = [left.expand(sizes), right.expand(sizes)], Layout.dense([*sizes[:-1], 1])
    result = make("matmul", operands, (len(sizes) - 1,), compute_type(a.dtype), layout, a.device)
    return result.squeeze([-1])


def either(x: Value, call: Fallback, operands: Sequence[View]) -> Value:
    """`x`, which a library call on these operands gives too. `x` must be all of a node that nothing else reads."""
    assert not x.node.in_graph and x.layout.offset == 0 and x.numel == x.node.layout.numel
    return make("either", [x, *operands], call, x.dtype, x.layout, x.device)


def concat(pieces: Sequence[Value], dim: int) -> Value:
    dim %= pieces[0].ndim
    pieces = [piece for piece in pieces if piece.sizes[dim] != 0] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    sizes = list(pieces[0].sizes)
    sizes[dim] = sum(piece.sizes[dim] for piece in pieces)
    order = next((piece for piece in pieces if piece.node.op != "full"), pieces[0]).layout.order
    return make("concat", pieces, dim, pieces[0].dtype, Layout.dense(sizes, order), pieces[0].device)


def gather(source: Value, indices: Sequence[Value], dims: Sequence[Indexed]) -> Value:
    """`source` has the result's sizes, and views the elements at index 0 of each indexed dimension."""
    operands = [source, *(index.to(torch.int64).expand(source.sizes) for index in indices)]
    return make("gather", operands, Indexing(tuple(dims)), source.dtype, Layout.dense(source.sizes), source.device)


def scatter(
    target: Value, x: Value, indices: Sequence[Value] = (), dims: Sequence[Indexed] = (), fold: str | None = None
) -> Node:
    """The next version of `target`'s buffer. `target` is to the result what `source` is in `gather`."""
    # The copies let fusion store an operand first if it reads what the scatter overwrites.
    operands = [x.copy(dtype=target.dtype), *(index.copy(dtype=torch.int64) for index in indices)]
    args = (target, *(operand.expand(target.sizes) for operand in operands))
    old = target.node
    return Node("scatter", args, Indexing(tuple(dims), fold), old.dtype, old.layout, old.device)
