"""Why a call runs eagerly, and what the user can do about it."""

from enum import Enum
from typing import NamedTuple


class Remedy(Enum):
    STATE = "Make that change outside of the function, or keep such state in an attribute of a module or an argument."
    GROWTH = "Return the values and collect them outside of the function, or write them into a tensor."
    SEED = "Set the seed outside of the function."
    LAYOUT = "Make a new tensor or a view, and leave the one from outside as it is."
    UNSTABLE = "Pass what varies as a tensor argument, or use torch.compile."
    UNSEEN = "Do that outside of the function, and pass the outcome as an argument."
    MEMORY = "Wrap that code in a custom op (torch.library.custom_op), or move it out of the function."
    RARE = "Pass a float that changes as a tensor, and keep other values that change out of the arguments."
    SIZES = "Rewrite that part with tensor ops, or pad the inputs to a few shapes."
    STATIC = "Leave out dynamic=False, or pad the inputs to a few shapes."
    ALIASING = "Pass tensors that do not overlap, such as clones."
    VALUE = "Keep the value in a tensor (torch.where, masks), or use torch.compile."
    GRADIENTS = "Call it under torch.no_grad(), or use torch.compile for training."
    MODE = "Call it outside of that context."
    UNSUPPORTED = "Move that part out of the function, or use torch.compile."


class Obstacle(NamedTuple):
    """`cause` completes "runs eagerly because". `source` is a file and line, where one is to blame."""

    cause: str
    remedy: Remedy
    source: str | None = None


class Refused(Exception):
    def __init__(self, cause: str, remedy: Remedy, source: str | None = None) -> None:
        super().__init__(cause)
        self.obstacle = Obstacle(cause, remedy, source)
