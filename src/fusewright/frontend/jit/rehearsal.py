"""Runs a recorded call once more, with symbolic sizes and no data, for a recording that holds for many sizes."""

import builtins
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.frontend.eager_ops import EagerOps
from fusewright.frontend.jit.bytecode import Author
from fusewright.frontend.jit.call_log import CallLog
from fusewright.frontend.jit.conditions import Generality
from fusewright.frontend.jit.director import Director, present_value
from fusewright.frontend.jit.hush import hushed
from fusewright.frontend.jit.naming import Namer, Recording
from fusewright.frontend.jit.obstacle import Refused
from fusewright.frontend.jit.patterns import Labels, OnlyTheseSizes
from fusewright.frontend.jit.recording import Outcome, recording_thread
from fusewright.frontend.jit.shadows import Abandoned, ShadowObserver
from fusewright.frontend.jit.situation import Situation, Watched
from fusewright.frontend.jit.substitution import Substitution
from fusewright.frontend.jit.symbols import Symbols
from fusewright.frontend.jit.writes import ArgumentState, LeakGuard
from fusewright.ir.sizes import Expr
from fusewright.runtime.compiled import collector_paused


def rehearse(
    function: Callable[..., Any], situation: Situation, outcome: Outcome, labels: Labels, keeps_log: bool
) -> tuple[Recording, str | None]:
    """Returns the recording, and a line that fixed a size if one did. Raises `Unsupported` with the reason.

    The call has already run. Its arguments are put back as they were before it, and afterwards as it left them.
    """
    assert outcome.recording
    if any(probe.made for probe in outcome.recording.probes):
        raise Unsupported("it makes a tensor whose size depends on data")
    storages = Counter(source.ref.storage for source in outcome.observer.sources.values())
    if any(storages[storage] > 1 for storage in outcome.recording.written):
        raise OnlyTheseSizes("it writes to a tensor that overlaps another")
    with compat.without_torch_function():
        beyond = outcome.recording.beyond and Watched.now(outcome.recording.beyond[0])
        roots = [each.watch.root.get() for each in (*situation.watched, *filter(None, [beyond]))]
        after, guard = ArgumentState(situation), LeakGuard(roots)
    grad_mode = torch.is_grad_enabled()
    try:
        outcome.before.restore()
        with collector_paused():
            made = _run(function, situation, outcome, labels, beyond, keeps_log)
    except Unsupported:
        raise
    except (Abandoned, Refused) as reason:
        raise Unsupported(str(reason)) from None
    except Exception as error:
        raise Unsupported(f"with symbolic sizes it raises {error!r:.200}") from None
    finally:
        torch.set_grad_enabled(grad_mode)
        after.restore()
        has_leaked = guard.undo()
    if has_leaked:
        raise Unsupported("it stores a size in a place that it was not known to write to")
    return made


def _run(
    function: Callable[..., Any],
    situation: Situation,
    outcome: Outcome,
    labels: Labels,
    beyond: Watched | None,
    keeps_log: bool,
) -> tuple[Recording, str | None]:
    concrete, real, real_log = outcome.recording, outcome.observer, outcome.call_log
    assert concrete and real_log
    symbols, log = Symbols(), CallLog(situation)
    observer = ShadowObserver(symbols, real)
    with compat.without_torch_function():
        substitution = Substitution(situation, labels, symbols, real.reads_strides)
        symbolic, observer.layouts = substitution.situation, substitution.layouts
        before = ArgumentState(symbolic)
    symbols.is_printing = observer.follower.is_printing
    with compat.new_fake_mode(symbols.environment), compat.python_dispatcher():
        director = Director(observer, symbols, log, real_log, bool(real.absolute))
        with recording_thread(), hushed(), _symbolic_len(outcome), EagerOps(), director, observer, observer.follower:
            result = function(*symbolic.args, **symbolic.kwargs)
        symbols.is_printing = bool
        with compat.without_torch_function():
            if not log.close(result, symbolic).matches(real_log.entries[len(log.entries) - 1], present_value):
                raise Unsupported("with symbolic sizes it returns or stores something else")
            observer.finish(symbols.sizes)
            namer = Namer(observer, symbolic, beyond, symbols.define)
            recording = namer.name_all(result, before, ArgumentState(symbolic))
    if all(size.node.expr.is_number for size in symbols.given):
        if symbols.pinned_at:
            raise Unsupported(f"it needs a size as a plain number ({symbols.pinned_at})")
        raise OnlyTheseSizes("a branch or an op holds only for the present sizes")
    recording.trace.static -= {
        source.ref.storage for key, source in observer.sources.items() if key in observer.layouts
    }
    # A number that only Python uses, such as a counter, must not keep calls from counting as the same sizes.
    for trace in (recording.trace, *(probe.trace for probe in recording.probes)):
        trace.inputs = [x for x in trace.inputs if not isinstance(x, Expr) or x in observer.used_symbols]
    recording.flags, recording.looks_up_attributes = concrete.flags, concrete.looks_up_attributes
    kept = log if keeps_log else None
    recording.generality = Generality(
        symbols.conditions(observer.used_symbols), substitution.tensors, substitution.ints, kept
    )
    return recording, symbols.pinned_at


def _len(sized: Any) -> Any:
    return sized.__len__() if isinstance(sized, torch.Tensor) else builtins.len(sized)


@contextmanager
def _symbolic_len(outcome: Outcome) -> Iterator[None]:
    """The built-in `len` makes a plain int of what it returns. So the code that calls it gets another for a while."""
    executed = outcome.observer.follower.executed.values() if "__len__" in outcome.observer.functions else ()
    callers = [
        each for each in executed if each.author in (Author.USER, Author.LIBRARY) and "len" in each.code.co_names
    ]
    spaces = [each.space for each in callers if each.space.setdefault("len", _len) is _len]
    try:
        yield
    finally:
        for space in spaces:
            space.pop("len", None)
