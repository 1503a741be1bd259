"""Keeps track of the graphs that Dynamo hands over: whose they are, and why each was compiled."""

import inspect
import weakref
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from types import CodeType
from typing import Any, NamedTuple

from fusewright.compat import profiling
from fusewright.frontend.recorder import LIBRARY_FOLDERS
from fusewright.options import Options
from fusewright.runtime.inspect.logbook import GraphBreak, Logbook, Recompile, logger
from fusewright.runtime.inspect.tap import Tap

_CALL_METHODS = ("forward", "__call__", "_call_impl", "_wrapped_call_impl")


class _CompiledFrame(NamedTuple):
    number: int
    code: CodeType  # of the frame: the function, or what follows a graph break
    kind: Any  # Dynamo lets callables of one kind share graphs
    identity: int


_entries: "weakref.WeakKeyDictionary[Logbook, _CompiledFrame]" = weakref.WeakKeyDictionary()
_numbers = count()


def with_logbook(options: Options, module: Any) -> Options:
    """Call this as the back end begins, with the graph that it was given. It logs the cause of a recompilation."""
    if (compiling := profiling.compiling()) is None:
        return options
    (code, cause), (root, frame) = compiling, profiling.compiled_call()
    kind, owner = _owner(root)
    name = code.co_qualname
    if code.co_filename.startswith(LIBRARY_FOLDERS):
        name = getattr(owner, "__qualname__", type(owner).__name__)
    earlier = (book for book, entry in list(_entries.items()) if cause and entry.code is code and entry.kind == kind)
    logbook = Logbook(name, next((book.recompiles for book in earlier), None), notes_runs=True)
    if (ended := getattr(module, "compile_subgraph_reason", None)) and ended.graph_break:
        places = [f"{frame.filename}:{frame.lineno}" for frame in ended.user_stack]
        own = [place for place in places if not place.startswith(LIBRARY_FOLDERS)] or places or [""]
        logbook.graph_break = GraphBreak(ended.reason.strip().partition("\n")[0], own[-1])
    _entries[logbook] = _CompiledFrame(next(_numbers), code, kind, id(owner))
    if cause:
        while frame and frame.f_back and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
            frame = frame.f_back
        source = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
        logbook.recompiles.append(Recompile(name, cause, source))
        logger.info("torch.compile recompiles %s (%s): %s", name, source, cause)
    return replace(options, logbook=logbook)


def latest_taps(function: Any) -> list[Tap]:
    """The programs of the latest call, in order. One that the call ran several times is there once."""
    kind, owner = _owner(function)
    entries = [(book, entry) for book, entry in list(_entries.items()) if entry.kind == kind]
    entries = [pair for pair in entries if pair[1].identity == id(owner)] or entries

    def runs(code: CodeType | None = None) -> Iterator[Tap]:
        return (tap for book, entry in entries if code in (None, entry.code) for tap in book.taps if tap.latest[0])

    if not entries:
        return []
    # A call begins with the frame that was compiled first, and with that frame's forward pass.
    first = min(entries, key=lambda pair: pair[1].number)[1].code
    began = max((tap.latest[0] for tap in runs(first) if tap.is_forward), default=())
    return sorted((tap for tap in runs() if tap.latest[0] >= began), key=lambda tap: tap.latest[0])


def _owner(function: Any) -> tuple[Any, Any]:
    """The kind of a callable, with or without `torch.compile` around it, and the object that stands for it."""
    function = inspect.unwrap(profiling.without_dynamo_wrapper(function))
    if inspect.ismethod(function):
        return (
            type(function.__self__),
            function.__name__ * (function.__name__ not in _CALL_METHODS),
        ), function.__self__
    return getattr(function, "__code__", (type(function), "")), function
