"""Rejects runs whose result PyTorch leaves open, so that every other run can be compared with no tolerance."""

import torch
from torch.utils._pytree import tree_leaves

from fusewright import compat
from fusewright.lower.schema import written_arguments

aten = torch.ops.aten
_SUMS = {aten.sum, aten.cumsum, aten.cumsum_}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}
_ACCUMULATING = {aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_, aten.index_put, aten.index_put_}
_ACCUMULATING |= {aten.scatter_reduce, aten.scatter_reduce_}
_CASTS = {aten._to_copy: 0, aten.copy_: 1}


class Undefined(Exception):
    pass


class Referee(compat.DispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, op.overloadpacket
        if op.is_view:
            return op(*args, **kwargs)
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for target in tree_leaves(written_arguments(op, args, kwargs)):
            operands.pop(next(at for at, x in enumerate(operands) if x is target))
            _check_write(target, operands, torch.Tag.pointwise in op.tags)
        if packet in _SUMS or packet in _PRODUCTS or packet in _ACCUMULATING:
            _check_sum([x for x in tree_leaves(args) if isinstance(x, torch.Tensor)], packet in _PRODUCTS)
        if packet in _CASTS and args[_CASTS[packet]].is_floating_point():
            dtype = kwargs.get("dtype", args[0].dtype)
            if not dtype.is_floating_point and dtype != torch.bool:
                source, limits = args[_CASTS[packet]].double(), torch.iinfo(dtype)
                if not ((source >= limits.min) & (source < limits.max)).all():
                    raise Undefined("a float is out of an integer's range")
        return op(*args, **kwargs)


def _bytes_of(x):
    everything = torch.arange(x.untyped_storage().nbytes())
    strides = [stride * x.itemsize for stride in x.stride()]
    return everything.as_strided((*x.shape, x.itemsize), (*strides, 1), x.storage_offset() * x.itemsize)


def _check_write(target, operands, pointwise):
    if not target.numel():
        return
    if not target.is_contiguous() and _bytes_of(target).unique().numel() != target.numel() * target.itemsize:
        raise Undefined("elements of the target share memory")
    for x in operands:
        if x.numel() and compat.storage_identity(x) == compat.storage_identity(target):
            read, written = _bytes_of(x), _bytes_of(target)
            if not (pointwise and torch.equal(read, written)) and torch.isin(read, written).any():
                raise Undefined("an operand overlaps the target")


def _check_sum(operands, multiplies):
    """Whole numbers add up alike in any order, while every partial sum is exact."""
    floats = [x for x in operands if x.is_floating_point() and x.numel()]
    sizes = [x.double().nan_to_num(0, 0, 0).abs() for x in floats]
    if any((size != size.floor()).any() for size in sizes):
        raise Undefined("it sums fractions")
    if floats:
        bound = sum(size.sum() for size in sizes) * (max(size.max() for size in sizes) if multiplies else 1)
        narrow = floats[0].itemsize == 2
        if bound > (256 * (16 if multiplies else 1) if narrow else 1 << 24):
            raise Undefined("a partial sum may be rounded")
