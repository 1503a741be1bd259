"""Why a call runs eagerly, and what the user can do about it."""

from enum import Enum
from typing import NamedTuple


class Remedy(Enum):
    STATE = "Keep such state in tensors that are updated in place (as a static KV cache does), or use torch.compile."
    UNSTABLE = "Pass what varies as a tensor argument, or use torch.compile."
    MEMORY = "Wrap that code in a custom op (torch.library.custom_op), or move it out of the function."
    RARE = "Pad inputs to a few shapes and pass changing numbers as tensors, or use torch.compile(dynamic=True)."
    VALUE = "Keep the value in a tensor (torch.where, masks), or use torch.compile."
    GRADIENTS = "Call it under torch.no_grad(), or use torch.compile for training."
    MODE = "Call it outside of that context."
    UNSUPPORTED = "Move that part out of the function, or use torch.compile."


class Refusal(NamedTuple):
    """`cause` completes "runs eagerly because". `source` is a file and line, where one is to blame."""

    cause: str
    remedy: Remedy
    source: str | None = None


class Refused(Exception):
    def __init__(self, cause: str, remedy: Remedy, source: str | None = None) -> None:
        super().__init__(cause)
        self.refusal = Refusal(cause, remedy, source)
