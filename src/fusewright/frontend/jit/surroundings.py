"""What only a run can tell: which of the state that no walk from the function has met is read by the code that ran."""

import gc
import os
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fusewright import compat
from fusewright.frontend.jit.bytecode import GLOBAL, LOOKUPS, Author, is_users, names_of, spelled_names
from fusewright.frontend.jit.follower import Executed, Follower
from fusewright.frontend.jit.obstacle import Refused, Remedy
from fusewright.frontend.jit.opaque import Memo
from fusewright.frontend.jit.state_walk import Places
from fusewright.frontend.jit.structure import CLOCK, Encounters
from fusewright.frontend.jit.variables import Variable, attributes_of, globals_of, imported_by
from fusewright.frontend.jit.watch import Watch

# Built-in functions, and methods by which an object that is otherwise harmless shows its state.
_UNSEEN_CALLS = (GLOBAL + "open", GLOBAL + "input", "locked", "initial_seed")


class Usage:
    """The names that a run has used. Of the user's code only the lines that ran count."""

    def __init__(self, follower: Follower) -> None:
        self.reads_environment = follower.reads_environment
        entries = list(follower.executed.values())
        self.own = [entry for entry in entries if entry.author is Author.USER]
        self.names: set[str] = set()
        self.own_names: dict[str, str] = {}  # each with a line that uses it
        self.printed: set[str] = set()  # those that are used only within a `print`
        self.optional: set[str] = set()  # strings that may name an attribute
        self.pairs: set[tuple[str, str]] = set()
        for code, _, author, _, lines in entries:
            self.names.add(code.co_name)
            if author is Author.LIBRARY and lines is not None:
                by_line = names_of(code).by_line
                self.names.update(*(by_line[line] for line in lines & by_line.keys()))
            elif author is not Author.USER and author is not Author.PYTHON:
                self.names.update(spelled_names(code), code.co_freevars)
        for entry in self.own:
            self._add_lines(entry)
        self.printed -= self.own_names.keys()
        self.names |= self.own_names.keys()
        # Whether an attribute that a tensor lacks can matter.
        outside = {n for e in entries if e.author in (Author.USER, Author.LIBRARY) for n in e.code.co_names}
        self.looks_up = not LOOKUPS.isdisjoint(outside)
        self.reads_flags = not outside.isdisjoint(("backends", "cudnn", "mkldnn", "get_float32_matmul_precision"))

    def _add_lines(self, entry: Executed) -> None:
        names, code = names_of(entry.code), entry.code
        self.pairs |= names.pairs
        self.optional.update(set(spelled_names(code)) - set(code.co_names))
        for line in (entry.lines or set()) & names.by_line.keys():
            if line in names.printing_lines:
                self.printed |= names.by_line[line]
            else:
                self.own_names |= dict.fromkeys(names.by_line[line], f"{code.co_filename}:{line}")

    def includes(self, name: str | None) -> bool:
        """A name that is put together at run time, as in `getattr(self, f"pool{n}")`, is known by its beginning."""
        return name is None or name in self.names or name.startswith(tuple(self.optional))


def check_sealed(encounters: Iterable[Encounters], usage: Usage) -> None:
    """Refuse a run that has used the name of an object that no walk can look into."""
    for each in encounters:
        for name, words, is_output in each.sealed:
            if usage.includes(name) or (name in usage.printed and not is_output):
                why = "which can give two different recordings" if words == CLOCK else "whose state jit cannot follow"
                cause = f"it uses {words}" + f" ({name})" * bool(name) + f", {why}"
                raise Refused(cause, Remedy.UNSEEN, usage.own_names.get(name or ""))
    for name in _UNSEEN_CALLS:
        if line := usage.own_names.get(name):
            raise Refused(f"it calls {name.removeprefix(GLOBAL)}, whose effects jit cannot follow", Remedy.UNSEEN, line)


def find_places(usage: Usage, encounters: Sequence[Encounters], known: Sequence[Watch]) -> Watch | None:
    """A watch on all that the run may have read beyond `encounters`. It is one of `known` if one covers that."""
    places = Places({})
    while True:
        needed = dict(_needed(usage, encounters))
        if needed.keys() <= places.variables.keys():
            break
        places = Places(needed | places.variables)
        watch = next((each for each in known if places.variables.keys() <= each.root.get().variables.keys()), None)
        watch = watch or Watch(places)
        encounters = [*encounters, watch.snapshot.encounters]
    return watch if places.variables else None


def _needed(usage: Usage, encounters: Sequence[Encounters]) -> Iterator[tuple[Any, Variable]]:
    walked = {key for each in encounters for key in each.variables}
    for variable in _variables(usage, encounters):
        if variable.key not in walked:
            yield variable.key, variable
    watched = {kind for each in encounters for kind in each.watched_classes}
    for kind in {kind for each in encounters for kind in each.classes} - watched:
        yield kind, _constant(kind.__name__, kind)
    for name, cached in (pair for each in encounters for pair in each.cached):
        if name is None or name in usage.own_names:
            memo = Memo(cached)
            yield (id(cached), compat.dict_version(memo.table)), Variable(f"{name}()", name or "", None, memo)
    for function in _strangers(usage, encounters):
        yield id(function), _constant(function.__name__, function)


def _constant(name: str, value: Any) -> Variable:
    return Variable(name, name, None, lambda: value)


def _variables(usage: Usage, encounters: Sequence[Encounters]) -> Iterator[Variable]:
    modules: list[tuple[str | None, ModuleType]] = [pair for each in encounters for pair in each.modules]
    for code, space, *_ in usage.own:
        yield from globals_of(code, space, spelled_names(code))
        modules += [(None, module) for module in imported_by(code, space)]
    names = {*usage.own_names, *usage.printed}
    for alias, module in dict.fromkeys(modules):
        own = (alias, module.__name__, module.__name__.rpartition(".")[2])
        dotted = {name for owner, name in usage.pairs if owner in own and name in names}
        yield from attributes_of(module, names, usage.optional, dotted)
    if usage.reads_environment:
        yield Variable.in_dict(vars(os), "environ", "os.")


def _strangers(usage: Usage, encounters: Sequence[Encounters]) -> Iterator[FunctionType]:
    """The user's closures that ran although no walk has met them, as one does that is registered with a library."""
    codes = [*(entry.code for entry in usage.own), *(code for each in encounters for code in each.codes)]
    inner = {id(constant) for code in codes for constant in code.co_consts if type(constant) is CodeType}
    met = {id(code) for code in codes[len(usage.own) :]} | inner
    lost = [e.code for e in usage.own if id(e.code) not in met and set(e.code.co_freevars) - {"__class__"}]
    if lost and not any(each.classes - {k for f in encounters for k in f.watched_classes} for each in encounters):
        yield from (each for each in gc.get_referrers(*lost) if type(each) is FunctionType and is_users(each))
