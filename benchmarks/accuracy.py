"""Whether a result is right: in fp32 by its distance from eager's, in 16 bits by its error beside eager's error."""

from typing import Any

import torch

from benchmarks.spec import Cell

NARROW = (torch.bfloat16, torch.float16)

# Each limit is a pair: on the norm of the error, and on the worst element, which alone would vanish in a large norm.
FP32_LIMITS = (1e-4, 1e-3)
LIMITS_OVER_EAGER = (1.5, 4.0)


def in_float32() -> Any:
    """A context for the reference. It is imported only now, so that no first call is spared that import."""
    from fusewright.llm.widening import InFloat32

    return InFloat32()


def tensors(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)


def _errors(actual: list[torch.Tensor], reference: list[torch.Tensor]) -> tuple[float, float]:
    """The relative error by norm and by worst element, of the worst output. NaN counts as infinite."""
    errors = []
    for got, wanted in zip(actual, reference, strict=True):
        difference = got.float() - wanted
        errors.append(torch.stack([difference.norm() / wanted.norm(), difference.abs().max() / wanted.abs().max()]))
    by_norm, by_element = torch.stack(errors).nan_to_num(nan=torch.inf, posinf=torch.inf).amax(0).tolist()
    return by_norm, by_element


def judge(actual: Any, eager: Any, reference: Any = None) -> Cell:
    """Compare a result with eager's. A 16-bit result also needs the `reference` that `in_float32` gives."""
    actual, eager = tensors(actual), tensors(eager)
    got, wanted = ([(tuple(each.shape), each.dtype) for each in result] for result in (actual, eager))
    if got != wanted:
        return {"wrong": f"returned {got}, but eager returns {wanted}"}

    if reference is None:
        errors, limits = _errors(actual, eager), FP32_LIMITS
        verdict: Cell = {"error": errors[0]}
    else:
        errors, eager_errors = _errors(actual, tensors(reference)), _errors(eager, tensors(reference))
        if torch.inf in eager_errors:
            return {"wrong": "eager's own result is not finite, so nothing can be checked against it"}
        limits = tuple(map(max, FP32_LIMITS, (a * b for a, b in zip(LIMITS_OVER_EAGER, eager_errors, strict=True))))
        verdict = {"error": errors[0], "error_ratio": errors[0] / max(eager_errors[0], FP32_LIMITS[0])}

    for kind, error, limit in zip(("by norm", "of the worst element"), errors, limits, strict=True):
        if error > limit:
            return verdict | {"wrong": f"the relative error {kind} is {error:.2e}, over the limit of {limit:.2e}"}
    return verdict
