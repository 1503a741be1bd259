"""What a recording has to know about an op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.ir.graph import map_leaves
from fusewright.lower.schema import changes_layout_only
from fusewright.lower.trace import Call, TensorRef, tensor_refs

aten: Any = torch.ops.aten
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}
_MOVES = {aten._to_copy, aten.cat, aten.copy_, aten.cumsum, aten.fill_, aten.sort, aten.stack, aten.topk, *_EMPTY}
_FALLIBLE = ("linalg", "cholesky", "solve", "inverse", "assert", "binary_cross_entropy", "hist", "unpool")
_DIVISIONS = ("div", "remainder", "fmod")


class Traits(NamedTuple):
    op: Any
    run: Callable[..., Any]
    is_plain_view: bool
    is_ordinary: bool  # it makes one tensor from its arguments, and nothing below applies
    makes_empty: bool
    writes: bool
    is_random: bool
    may_be_sized_by_data: bool
    returns_values: bool
    reads_elements: bool
    may_fail: bool  # for some values of its operands
    checks_integers: bool  # it may fail for some values of an integer operand, such as an index


# By id, because an op's hash is computed in Python.
_known: dict[int, Traits] = {}


def traits_of(op: Any) -> Traits:
    return _known.get(id(op)) or _known.setdefault(id(op), _find_traits(op))


def _find_traits(op: Any) -> Traits:
    schema, is_aten = compat.schema(op), op.namespace == "aten"
    name, returns = schema.name, [str(result.type) for result in schema.returns]
    special = {
        "makes_empty": op.overloadpacket in _EMPTY,
        "writes": schema.is_mutable,
        "is_random": torch.Tag.nondeterministic_seeded in op.tags,
        "may_be_sized_by_data": not is_aten
        or torch.Tag.dynamic_output_shape in op.tags
        or name in compat.UNTAGGED_DYNAMIC_OPS,
        "returns_values": any("Tensor" not in kind for kind in returns),
    }
    is_primitive, is_view = is_aten and not compat.is_composite(op), changes_layout_only(op)
    is_special_view = schema.is_mutable or op.overloadpacket in (aten.as_strided, aten.lift_fresh)
    is_arithmetic = is_view or torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    return Traits(
        op,
        compat.direct_call(op),
        is_plain_view=is_primitive and is_view and not is_special_view,
        is_ordinary=is_primitive and not is_view and returns == ["Tensor"] and not any(special.values()),
        reads_elements=not (is_aten and (name.endswith("_like") or name.startswith("aten::new_"))),
        may_fail=not is_aten or special["is_random"] or any(word in name for word in _FALLIBLE),
        checks_integers=any(word in name for word in _DIVISIONS) or not (is_arithmetic or op.overloadpacket in _MOVES),
        **special,
    )


def stand_in(ref: Any, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(ref.layout.sizes, ref.layout.strides, dtype=ref.dtype, device=device)


def is_sized_by_data(call: Call) -> bool:
    if call.op.overloadpacket is aten.index:
        return any(ref.dtype in (torch.bool, torch.uint8) for ref in tensor_refs(call.args[1]))
    if call.op.namespace == "aten":
        return call.kwargs.get("output_size") is None
    if torch.Tag.dynamic_output_shape in call.op.tags or not call.results:
        return bool(call.results)

    def on_meta(leaf: Any) -> Any:
        return stand_in(leaf, "meta") if type(leaf) is TensorRef else leaf

    # Only its fake kernel can tell for a custom op. Without one, the compiled program checks the sizes.
    if tensor_refs((call.args, call.kwargs)) and compat.has_meta_kernel(call.op):
        try:
            call.op(*map_leaves(on_meta, call.args), **map_leaves(on_meta, call.kwargs))
        except Exception as error:
            return "data-dependent" in str(error)
    return False
