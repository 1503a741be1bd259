"""Follows the Python code that a recording runs: which functions, which of the user's lines, and what they call."""

import contextlib
import ctypes
import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any, NamedTuple

import torch

from fusewright.frontend.jit import bytecode
from fusewright.frontend.jit.bytecode import Author, author_of, author_of_code, names_of
from fusewright.frontend.jit.obstacle import Obstacle, Remedy

# What these do, and whatever they call, has no bearing on a result.
_QUIET = frozenset({"logging", "warnings", "_py_warnings", "traceback", "pprint", "importlib", "_frozen_importlib"})
# The standard library's modules that compute from their arguments alone. `streams` follows `random`.
PURE_MODULES = frozenset(
    """__future__ _abc _bisect _collections _collections_abc _functools _heapq _json _operator _random _sre _struct
    _warnings _weakref _weakrefset abc argparse array base64 binascii bisect builtins cmath codecs collections
    configparser contextlib contextvars copy copyreg dataclasses decimal encodings enum fnmatch fractions functools gc
    hashlib heapq inspect itertools json keyword math numbers operator random re reprlib statistics string struct sys
    textwrap types typing unicodedata weakref""".split()  # noqa: SIM905
)
_THREADING = frozenset({"threading", "concurrent", "queue", "multiprocessing", "asyncio"})
_HANDOVERS = frozenset(
    """start submit map starmap apply apply_async put put_nowait get get_nowait result set wait wait_for notify
    notify_all acquire release send recv run run_until_complete call_soon_threadsafe""".split()  # noqa: SIM905
)
# The functions of `pathlib` and `os.path` that do more than work on text.
_FILE_ACCESS = ("open", "read", "write", "stat", "exists", "is", "get", "glob", "iterdir", "touch", "mkdir", "unlink")

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))
_enter_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_EnterTracing", ctypes.pythonapi))
_leave_tracing = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThreadState_LeaveTracing", ctypes.pythonapi))


class Executed(NamedTuple):
    code: CodeType
    space: dict[str, Any]  # its globals
    author: Author
    package: str
    lines: set[int] | None  # those that ran, if they were followed


class Follower:
    """A context that takes the place of this thread's trace function, and so of a debugger's."""

    def __init__(self, refuse: Callable[[Obstacle], None], sealed_names: Collection[str]) -> None:
        """It notes the lines of the user's code, and of library functions that mention one of the `sealed_names`."""
        self._sealed_names = frozenset(sealed_names)
        self.executed: dict[int, Executed] = {}  # by the code's id
        self.reads_environment = False
        self._refuse, self.pauses = refuse, 0
        self._quiet: FrameType | None = None  # the outermost frame of a call that is not followed
        self._contexts: list[Any] = []  # the context managers that are open

    def __enter__(self) -> "Follower":
        self._outer, self._previous, self._state = sys._getframe(1), sys.gettrace(), _thread_state()
        sys.settrace(self._on_call)
        return self

    def __exit__(self, *error: Any) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(self._previous)
        else:
            self._refuse(Obstacle("a debugger took over while it ran", Remedy.MODE))
        del self._outer

    def pause(self) -> None:
        """Unlike `sys.settrace(None)`, this does not make Python 3.12 instrument every function again."""
        self.pauses += 1
        if self.pauses == 1:
            _enter_tracing(self._state)

    def resume(self) -> None:
        self.pauses -= 1
        if not self.pauses:
            _leave_tracing(self._state)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._quiet:
            return None
        code = frame.f_code
        if (entry := self.executed.get(id(code))) is None:
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            author = author_of_code(code, frame.f_globals)
            by_line = author is Author.USER or (
                author is Author.LIBRARY and not self._sealed_names.isdisjoint(code.co_names)
            )
            entry = Executed(code, frame.f_globals, author, package, set() if by_line else None)
            self.executed[id(code)] = entry
        if code.co_name in ("__enter__", "__exit__") and code.co_argcount:
            self._note_context(frame, entry)
        if entry.lines is not None:
            return self._on_line
        if entry.author is Author.PYTHON and self._enters_standard_library(frame, entry):
            self._quiet, frame.f_trace_lines = frame, False
            return self._on_quiet
        return None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if (entry := self.executed.get(id(frame.f_code))) and entry.lines is not None:
            entry.lines.add(frame.f_lineno)
        return self._on_line

    def _on_quiet(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return":
            self._quiet = None
        return self._on_quiet

    def _note_context(self, frame: FrameType, entry: Executed) -> None:
        if entry.package == "contextlib" or entry.author is Author.USER:
            context = frame.f_locals.get(entry.code.co_varnames[0])
            self._contexts = [other for other in self._contexts if other is not context]
            self._contexts += [context] * (entry.code.co_name == "__enter__")

    def _enters_standard_library(self, frame: FrameType, entry: Executed) -> bool:
        """Judge the call, and return whether all that happens inside it is to be passed over."""
        package, name = entry.package, entry.code.co_name
        if package in _QUIET:
            return True
        if package in PURE_MODULES and not entry.code.co_qualname.startswith("SystemRandom"):
            return False
        caller = frame.f_back
        while caller and self._is_pure(caller):
            caller = caller.f_back
        assert caller
        where = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        if package in _THREADING:
            if name in _HANDOVERS and not _starts_bare_builtin(frame):
                cause = f"it works with another thread or a queue, through {entry.code.co_qualname}"
                self._refuse(Obstacle(cause, Remedy.UNSEEN, where))
        elif author_of(caller.f_code.co_filename) is not Author.USER:
            return False
        elif package == "os" and entry.code.co_qualname.startswith(("getenv", "_Environ")):
            self.reads_environment = True
        elif package not in ("pathlib", "posixpath", "genericpath") or name.startswith(_FILE_ACCESS):
            cause = f"it calls {package}.{entry.code.co_qualname}, whose effects jit cannot follow"
            self._refuse(Obstacle(cause, Remedy.UNSEEN, where))
        return True

    def _is_pure(self, frame: FrameType) -> bool:
        entry = self.executed.get(id(frame.f_code))
        return entry is not None and entry.author is Author.PYTHON

    def _frames(self) -> Iterator[FrameType]:
        """Those of the recorded call, from the innermost one that is not ours."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._outer:
            if not str(frame.f_globals.get("__name__")).startswith("fusewright.frontend"):
                yield frame
            frame = frame.f_back

    def is_printing(self) -> bool:
        """Whether the code that runs now belongs to a `print`, a log message or a warning."""
        users = (frame for frame in self._frames() if author_of(frame.f_code.co_filename) is Author.USER)
        return bool(self._quiet) or any(frame.f_lineno in names_of(frame.f_code).printing_lines for frame in users)

    def catches_errors(self) -> bool:
        """Whether the function would carry on if the op that runs now raised an error for its data."""
        around = any(
            (code := frame.f_code).co_exceptiontable and bytecode.catches_errors(code, frame.f_lasti)
            for frame in self._frames()
        )
        return around or any(map(_suppresses, self._contexts))

    def subclass_in_construction(self) -> type | None:
        """The tensor subclass that the running line calls, if it calls one."""
        if (frame := next(self._frames(), None)) is None:
            return None
        chains = bytecode.operands_of_call(frame.f_code, frame.f_lasti)
        takes_type = any(chain[0] == "type" or "__class__" in chain for chain in chains)
        for first, *attributes in chains:
            value = frame.f_locals.get(first, frame.f_globals.get(first))
            for name in attributes:
                value = inspect.getattr_static(value, name, value if name == "__class__" else None)
            kind = type(value) if takes_type and isinstance(value, torch.Tensor) else value
            if isinstance(kind, type) and issubclass(kind, torch.Tensor):
                return None if kind is torch.Tensor else kind
        return None


def _starts_bare_builtin(frame: FrameType) -> bool:
    """A thread whose target is a C function with no arguments can reach no tensor of the call."""
    thread = frame.f_locals.get("self")
    target, args, kwargs = (getattr(thread, name, None) for name in ("_target", "_args", "_kwargs"))
    is_bare = isinstance(target, BuiltinFunctionType) and not args and not kwargs
    return is_bare and not isinstance(target.__self__, torch.Tensor)  # type: ignore[union-attr]


def _suppresses(context: Any) -> bool:
    if isinstance(context, contextlib.suppress):
        return any(map(bytecode.is_data_error, context._exceptions))  # type: ignore[attr-defined]
    if frame := getattr(getattr(context, "gen", None), "gi_frame", None):  # made by `contextmanager`
        return bytecode.catches_errors(frame.f_code, frame.f_lasti)
    leave = getattr(type(context), "__exit__", None)
    if not (inspect.isfunction(leave) and bytecode.is_users(leave)):
        return False
    steps = list(dis.get_instructions(leave))
    returned = [steps[at - (s.opname == "RETURN_VALUE")] for at, s in enumerate(steps) if "RETURN_" in s.opname]
    return any("CONST" not in step.opname or step.argval for step in returned)
