"""The parts of an attention kernel, for the devices' schedulers."""

from collections.abc import Sequence

from fusewright.fusion.kernel import Kernel, Op
from fusewright.ir.attention import ATTENTIONS, BATCH, DEPTH, GROUP, HEAD, KEY, QUERY, WIDTH, Attending
from fusewright.ir.sizes import Size, hint, minimum, product


class AttentionKernel:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.op = kernel, kernel.ops[kernel.find(*ATTENTIONS)[0]]
        self.attending: Attending = self.op.attr
        self.query, self.key, self.value = (kernel.ops[arg] for arg in self.op.args[:3])
        self.itemsize = self.query.dtype.itemsize

    @property
    def depth(self) -> int:
        """Of a query and a key. Only where it is known to be a constant."""
        return hint(self.kernel.extents[DEPTH])

    @property
    def width(self) -> int:
        """Of a value. Only where it is known to be a constant."""
        return hint(self.kernel.extents[WIDTH])

    @property
    def table(self) -> Op:
        """The load of a sequence's pages. Its coordinate along the keys counts pages."""
        return self.kernel.ops[self.op.args[3]]

    @property
    def start(self) -> Op:
        """The load of a sequence's first query. Its coordinate along the batch may be one past the last."""
        return self.kernel.ops[self.op.args[4]]

    @property
    def crossing(self) -> Op:
        """The load of what is multiplied with the values, if the attention is `crossed`."""
        return self.kernel.ops[self.op.args[3]]

    @property
    def is_latent(self) -> bool:
        """Whether each value is the start of its key, in memory."""
        key, value = self.key.attr, self.value.attr
        alike = (key.buffer, key.steps, key.place.offset) == (value.buffer, value.steps, value.place.offset)
        steps = [[x.place.strides[axis] for axis in (BATCH, HEAD, KEY)] for x in (key, value)]
        same_columns = key.place.strides[DEPTH] == value.place.strides[WIDTH] and self.width <= self.depth
        return self.attending.softmax and alike and steps[0] == steps[1] and same_columns

    def uses_sight(self, rows: int, keys: int) -> bool:
        """Whether each step of a template, of so many rows and keys, lies within one block of the `sight`."""
        queries_a_block, keys_a_block = self.attending.sight_block
        return self.attending.sight is not None and queries_a_block % rows == 0 and keys_a_block % keys == 0

    def head_and_row_axes(self, by_token: bool = False) -> tuple[list[int], list[int]]:
        """The axes that choose the keys, and those along which queries share them, each from the slowest on."""
        if not self.attending.softmax or (self.attending.sight is not None and not by_token):
            return [BATCH, HEAD, GROUP], [QUERY]
        if not self.attending.paging:
            return [BATCH, HEAD], [GROUP, QUERY]
        return ([QUERY, HEAD], [GROUP]) if by_token else ([HEAD], [QUERY, GROUP])

    @property
    def rows(self) -> Size:
        """The queries of all heads."""
        return self.count(range(bool(self.attending.paging), WIDTH))

    @property
    def most_keys(self) -> Size:
        """That any one query sees."""
        keys, reach = self.kernel.extents[KEY], self.attending.reach
        return keys if reach is None else minimum(keys, reach)

    def count(self, axes: Sequence[int]) -> Size:
        return product(self.kernel.extents[axis] for axis in axes)
