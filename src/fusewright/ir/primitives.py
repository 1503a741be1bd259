"""The primitive ops.

An op on float16 or bfloat16 computes in float32 and rounds its result. Integers wrap. Unless a note says otherwise,
an op's operands have its dtype and its sizes, and it means what the PyTorch function of its name means.
"""

from typing import NamedTuple

import torch

from fusewright.ir.sizes import Size

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# Only `cast` reads or makes these.
FLOAT8S = (torch.float8_e4m3fn,)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


class Elementwise(NamedTuple):
    arity: int
    dtypes: tuple[torch.dtype, ...]  # of the operands
    cost: int = 1  # roughly in instructions; decides what is cheap to compute twice


def _each(names: str, arity: int, dtypes: tuple[torch.dtype, ...], cost: int = 1) -> dict[str, Elementwise]:
    return dict.fromkeys(names.split(), Elementwise(arity, dtypes, cost))


COMPARISONS = ("eq", "ne", "lt", "le")  # give bool

ELEMENTWISE = {
    **_each("cast", 1, DTYPES + FLOAT8S, 0),  # to the node's dtype; to the operand's own, it is a copy
    **_each("where", 3, DTYPES),  # the first operand is bool
    **_each("eq ne lt le", 2, DTYPES),
    **_each("maximum minimum", 2, FLOATS + INTEGERS),  # NaN wins
    **_each("add sub mul", 2, FLOATS + INTEGERS),
    **_each("neg abs", 1, FLOATS + INTEGERS),
    **_each("bitwise_and bitwise_or bitwise_xor", 2, (*INTEGERS, torch.bool)),
    **_each("bitwise_not", 1, (*INTEGERS, torch.bool)),
    **_each("bitwise_left_shift bitwise_right_shift", 2, INTEGERS),
    # C's `/` and `%`. The lowest integer by -1 wraps. A zero divisor raises on the CPU, and gives any value on CUDA.
    **_each("quotient rest", 2, INTEGERS, 16),
    **_each("fma", 3, FLOATS),  # a * b + c, rounded once
    **_each("div", 2, FLOATS, 4),
    **_each("copysign", 2, FLOATS),
    **_each("floor ceil trunc round", 1, FLOATS),
    **_each("sqrt rsqrt", 1, FLOATS, 4),
    **_each("exp exp2", 1, FLOATS, 8),
    **_each("sigmoid", 1, FLOATS, 11),  # needs no correctly rounded division
    # normal_cdf is (1 + erf(x / sqrt 2)) / 2, with that formula's absolute error. It is cheaper than erf.
    **_each("normal_cdf tanh erf erfc expm1 log log2 log10 log1p", 1, FLOATS, 16),
    **_each("sin cos tan asin acos atan sinh cosh asinh acosh atanh lgamma", 1, FLOATS, 32),
    **_each("pow atan2 hypot fmod", 2, FLOATS, 32),
}

# The attribute of a `cast` that only gives its operand eager's layout. Readers that can should read the operand.
AVOIDABLE = True
# The attribute of a `cast` that lays a convolution's windows out as rows. The product that reads it never stores it.
WINDOWS = "windows"

# The elementwise op that each reduction folds with. Operands are float32, float64, int32 or int64.
REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
# The reduction of which each scan gives every prefix.
SCANS = {"cumsum": "sum", "cumprod": "prod", "cummax": "amax", "cummin": "amin"}
# The ops that a vendor's library may do instead. One of them comes shortly before each `either`.
LIBRARY_WORK = ("matmul", "attention")


def identity(reduction: str, dtype: torch.dtype) -> int | float:
    """What a reduction starts from."""
    if reduction in ("amax", "amin"):
        low, high = (
            (-torch.inf, torch.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        return low if reduction == "amax" else high
    return int(reduction == "prod")


class Indexed(NamedTuple):
    """One dimension that a gather or a scatter addresses through a tensor of indices."""

    size: Size
    stride: Size
    wraps: bool  # whether a negative index counts from the end
    # What eager raises on the CPU for an index out of range. With None, a scatter leaves such an element out,
    # and an attention trusts that there is none.
    error: type[Exception] | None = IndexError


class Indexing(NamedTuple):
    """How a gather or a scatter finds its elements."""

    dims: tuple[Indexed, ...] = ()  # one for each operand that holds indices
    fold: str | None = None  # the reduction with which a scatter takes its values in, if it does not overwrite
    distinct: bool = False  # a scatter's indices may be taken to differ from each other

    @property
    def skips(self) -> bool:
        """Whether a scatter leaves out the elements whose indices are out of range."""
        return any(dim.error is None for dim in self.dims)


# The other ops, with their operands and `attr`:
#
# input      ()                      the argument's position
# constant   ()                      the position in `Graph.constants`
# empty      ()                      memory with no values yet
# full       ()                      a Python number that the dtype holds exactly, or a Size (the dtype is int64)
# iota       ()                      0, 1, 2, ... in int64
# sum, ...   (x)                     the reduced dimensions, which stay with size 1
# cumsum, .. (x)                     a tuple of the one scanned dimension
# matmul     (a, b)                  both [..., M, N, K], a repeated over N and b over M; gives [..., M, N, 1],
#                                    the sum of a * b over K in the compute type
# concat     (pieces...)             the dimension
# gather     (source, indices...)    an Indexing; element i is source[i] moved by index[i] * stride
# scatter    (target, x, indices...) an Indexing; the next version of target's buffer, in which
#                                    target[i], moved likewise, is set to x[i] or folded with it. With no indices it
#                                    writes a view
# attention  (q, k, v, others...)    an Attending; see `attention.py`
# logsumexp  (q, k, v, others...)    the same; it is the second result of the attention with these operands
# either     (x, tensors...)         a Fallback on the tensors, whose first result equals x. Planning replaces the node
#                                    by x, which is generated, or by that call
# call       (tensors...)            a Fallback; has no buffer of its own
# result     (call)                  which of the call's flattened results
# written    (target, call)          the next version of target's buffer, as the call left it
