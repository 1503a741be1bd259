"""What a code object says about itself: whose it is, which names it uses, and which errors it catches."""

import builtins
import dis
import enum
import importlib.metadata
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, pairwise
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from fusewright.frontend.recorder import LIBRARY_FOLDERS

_SITES = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.path.dirname(torch.__file__)))
_INSTALLED = tuple(os.path.join(folder, "") for folder in _SITES)
_STANDARD = (os.path.join(sysconfig.get_path("stdlib"), ""), "<frozen")
# Code that uses one of these may ask for a name that it holds as a string, or for one that is absent.
LOOKUPS = frozenset({"getattr", "hasattr", "vars", "dir", "globals", "attrgetter", "__dict__", "AttributeError"})
GLOBAL = "global "  # `Vocabulary.by_line` has each global a second time, with this in front
_IMPORTERS = frozenset({"import_module", "__import__", "modules"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# What an op raises when its data is at fault.
_DATA_ERRORS = (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError)


class Author(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # an installed package
    FRAMEWORK = enum.auto()  # PyTorch or Fusewright
    PYTHON = enum.auto()  # the standard library


@lru_cache(maxsize=4096)
def author_of(path: str) -> Author:
    if path.startswith((*LIBRARY_FOLDERS, "<fusewright")):
        return Author.FRAMEWORK
    if path.startswith(_INSTALLED):
        return Author.LIBRARY
    if path.startswith(_STANDARD):
        return Author.PYTHON
    return Author.LIBRARY if path.startswith(_installed_elsewhere(*sys.path)) else Author.USER


@lru_cache(maxsize=4)
def _installed_elsewhere(*folders: Any) -> tuple[str, ...]:
    """The packages that an installer has put into other folders on the path, as `pip install --target` does."""
    others = [str(folder) for folder in folders if not os.path.join(folder, "").startswith((*_INSTALLED, *_STANDARD))]
    records = [(each, each.read_text("RECORD") or "") for each in importlib.metadata.distributions(path=others)]
    tops = {
        (each, line.partition("/")[0]) for each, record in records for line in record.splitlines() if ".py," in line
    }
    return tuple(os.path.join(str(each.locate_file(top)), "") for each, top in tops)


def author_of_code(code: CodeType, space: dict[str, Any]) -> Author:
    """Generated code, such as a dataclass's `__init__`, belongs to the module that it was generated for."""
    if not code.co_filename.startswith("<") or code.co_filename.startswith(_STANDARD):
        return author_of(code.co_filename)
    if str(space.get("__name__")).startswith("namedtuple_"):
        return Author.FRAMEWORK
    return author_of(space.get("__file__") or code.co_filename)


def is_users(thing: Any) -> bool:
    """Whether a function, a class or a Python module is the user's own, and not part of an installed package."""
    if isinstance(thing, FunctionType):
        return author_of_code(thing.__code__, thing.__globals__) is Author.USER
    name = str(thing.__module__ if isinstance(thing, type) else thing.__name__)
    space = getattr(sys.modules.get(name) if isinstance(thing, type) else thing, "__dict__", {})
    # A folder with no `__init__.py` has no file, only a list of paths.
    if path := space.get("__file__") or next(iter(space.get("__path__") or ()), None):
        return author_of(path) is Author.USER
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return name == "__main__"
    return package == name or package not in sys.modules or is_users(sys.modules[package])


class Vocabulary(NamedTuple):
    """`pairs` has `("time", "sleep")` for `time.sleep`. `imports` has each module's name, after its leading dots."""

    by_line: dict[int, set[str]]
    pairs: set[tuple[str, str]]
    imports: list[str]
    printing_lines: set[int]


def spelled_names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code itself may use, without those of the functions inside it."""
    if LOOKUPS.isdisjoint(code.co_names):
        return code.co_names
    return (*code.co_names, *(text for text in _strings(code.co_consts) if text.isidentifier()))


@lru_cache(maxsize=1024)
def all_spelled_names(code: CodeType) -> tuple[str, ...]:
    inner = (all_spelled_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(dict.fromkeys(chain(spelled_names(code), *inner)))


def _strings(constants: Any) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif type(constant) in (tuple, frozenset):
            yield from _strings(constant)


def names_of(code: CodeType) -> Vocabulary:
    return _names_of(code, code.co_filename)


@lru_cache(maxsize=1024)
def _names_of(code: CodeType, file: str) -> Vocabulary:
    names, looks_up = Vocabulary({}, set(), [], set()), not LOOKUPS.isdisjoint(code.co_names)
    steps, module = _instructions(code), ""
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            names.imports.append("." * steps[at - 2].argval + (module := step.argval))
        elif step.opname == "IMPORT_FROM":
            names.pairs.add((module, step.argval))
        elif step.opname in _ATTRIBUTE_LOADS and isinstance(steps[at - 1].argval, str):
            names.pairs.add((steps[at - 1].argval, step.argval))
        if (line := step.positions and step.positions.lineno) and (looks_up or step.opname != "LOAD_CONST"):
            names.by_line.setdefault(line, set()).update(_strings([step.argval]))
            if step.opname == "LOAD_GLOBAL":
                names.by_line[line].add(GLOBAL + step.argval)
    if not _IMPORTERS.isdisjoint(code.co_names):
        names.imports.extend(_strings(code.co_consts))
    for first, second in pairwise(steps):  # the arguments of a call may go on for several lines
        if first.argval == "print" and first.opname == "LOAD_GLOBAL" and (start := first.positions):
            spans = (step.positions for step in steps if step.opname.startswith("CALL") and step.offset > second.offset)
            end = next((span.end_lineno for span in spans if span and span[::2] == start[::2]), start.lineno)
            names.printing_lines.update(range(start.lineno or 0, (end or 0) + 1))
    return names


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


@lru_cache(maxsize=4096)
def catches_errors(code: CodeType, offset: int) -> bool:
    """Whether an `except` clause around the instruction at this offset could take an op's error and carry on."""
    entries = dis.Bytecode(code).exception_entries if code.co_exceptiontable else ()  # type: ignore[attr-defined]
    while entry := next((each for each in entries if each.start <= offset < each.end), None):
        offset = entry.target
        if _handles(code, offset):
            return True
    return False


def _handles(code: CodeType, start: int) -> bool:
    """Follows each way through a handler. A `finally` block, or a clause that ends in `raise`, passes the error on."""
    opening = [dis.opname[opcode] for opcode in code.co_code[start : start + 4 : 2]]
    if opening[0] != "PUSH_EXC_INFO" or opening[1] == "WITH_EXCEPT_START":
        return False
    steps, is_own = _instructions(code), author_of(code.co_filename) is Author.USER

    def position(offset: int) -> int:
        return next(at for at, step in enumerate(steps) if step.offset >= offset)

    pending, seen = [position(start)], set()
    while pending:
        at, loaded = pending.pop(), []
        while at not in seen:
            seen.add(at)
            step, at = steps[at], at + 1
            if step.opname == "POP_EXCEPT" or (step.opname == "RAISE_VARARGS" and step.arg and is_own):
                return True
            if step.opname in ("RERAISE", "RAISE_VARARGS"):
                break
            if step.opname.startswith("LOAD_"):
                loaded.append(step.argval)
            elif step.opname == "CHECK_EXC_MATCH" and not any(map(_may_name_data_error, loaded)):
                pending.append(position(steps[at].argval))
                break
            elif step.opcode in dis.hasjrel:
                pending.append(position(step.argval))
                if step.opname.startswith("JUMP_") and "IF" not in step.opname:
                    break
    return False


def _may_name_data_error(name: Any) -> bool:
    if name in ("torch", "cuda", "OutOfMemoryError"):
        return False
    return is_data_error(getattr(builtins, str(name), Exception))


def is_data_error(kind: Any) -> bool:
    """Whether catching this class catches an error that an op raises for its data."""
    return any(issubclass(error, kind) for error in (*_DATA_ERRORS, torch.linalg.LinAlgError))


def operands_of_call(code: CodeType, offset: int) -> list[list[str]]:
    """The dotted names in the call expression that is running at this offset, from left to right."""
    steps = [step for step in _instructions(code) if step.offset <= offset and step.positions]
    span: Any = steps[-1].positions
    chains: list[list[str]] = []
    for step in steps:
        where: Any = step.positions
        if None in where or None in span or not span[::2] <= where[::2] <= span[1::2]:
            continue
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF"):
            chains.append([step.argval])
        elif step.opname in _ATTRIBUTE_LOADS and chains:
            chains[-1].append(step.argval)
    return chains
