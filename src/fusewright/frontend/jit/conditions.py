"""For which sizes a rehearsal holds, and where a call's arguments give those sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class SizeConditions:
    """The arguments give the symbols in `given`, and the programs take those in `symbols`.

    `definitions` are assignments that compute further symbols and numbers, and `required` are expressions.
    """

    def __init__(
        self,
        given: list[str],
        symbols: list[str],
        definitions: Sequence[str],
        required: Sequence[str],
        functions: Mapping[str, Any],
        source_of: Callable[[Any], str],
    ) -> None:
        self.given, self.symbols, self.required = given, symbols, required
        self._functions, self._source_of = dict(functions), source_of
        lines = [*definitions, f"holds = {' and '.join(f'({each})' for each in required) or True}"]
        self._code = compile("\n".join(lines), "<fusewright.jit>", "exec")

    def evaluate(self, values: Sequence[int]) -> dict[str, Any] | None:
        """For these values of the given symbols, those of all names. None if a condition fails."""
        names = dict(zip(self.given, values, strict=True))
        try:
            exec(self._code, self._functions, names)
        except (ArithmeticError, ValueError, TypeError):  # the function itself would fail, or go another way
            return None
        return names if names["holds"] else None

    def value_of(self, number: Any, names: dict[str, Any]) -> Any:
        """The value of a number of the rehearsal, where the symbols have other values."""
        return eval(self._source_of(number), self._functions, names)


class SizedLayout(NamedTuple):
    """Each entry is an int, or source in the given symbols. A stride that does not matter is None."""

    sizes: tuple[int | str, ...]
    strides: tuple[int | str | None, ...]


class Generality(NamedTuple):
    """What a recording that holds for many sizes has beside the others. Positions are those of the arguments' walk."""

    conditions: SizeConditions
    tensors: dict[int, SizedLayout]
    ints: dict[int, str]
    log: Any  # the rehearsal's `CallLog`, which is kept for an audit
