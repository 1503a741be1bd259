"""Decides for each call that misses the hot path: another replay, a compilation, a recording or plain eager."""

import inspect
import os
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import FusewrightWarning, Unsupported
from fusewright.frontend.jit.cases import MAX_RECORDINGS, Case, Signature
from fusewright.frontend.jit.compare import outline
from fusewright.frontend.jit.modes import current_modes, mode_difference
from fusewright.frontend.jit.policy import PATIENCE, Policy, Sighting
from fusewright.frontend.jit.recording import ARGUMENT_ROOTS, Outcome, Situation, Watched, is_recording, record
from fusewright.frontend.jit.refusal import Refusal, Refused, Remedy
from fusewright.frontend.jit.replay import MISS, miss
from fusewright.frontend.jit.structure import difference, walk_arguments
from fusewright.frontend.jit.watch import Watch
from fusewright.frontend.recorder import caller_line
from fusewright.options import Options
from fusewright.runtime.inspect.logbook import Logbook, Recompile, logger

_FIRST, _SECOND = "the first call", "a second run, to confirm the first"
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Dispatcher:
    """The lock guards bookkeeping only. It is never held while the user's code or the compiler runs."""

    def __init__(self, function: Callable[..., Any], options: Options, strict: bool) -> None:
        self.function, self.options, self.strict = function, options, strict
        self.logbook = Logbook(self._name())
        self._lock = threading.RLock()
        self._worker: futures.ThreadPoolExecutor | None = None
        self._signatures: OrderedDict[tuple[Any, ...], Signature] = OrderedDict()
        self.reset()
        _dispatchers.add(self)

    def reset(self) -> None:
        with self._lock:
            self.latest: Callable[..., Any] = miss  # the replay that ran last
            self.latest_case: Case | None = None
            self._latest_key: Any = None
            while self._signatures:
                self._evict()
            self._policy = Policy(self.options.signature_cache_size)
            self._watches: dict[int, Watch] = {}
            self._found: list[Watch] = []  # modules that turned up only while the function ran
            self._warned: set[Remedy] = set()
            self._recorded_key: Any = None
            self._failures: list[BaseException] = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_recording():
            return self.function(*args, **kwargs)
        self._raise_failure()
        try:
            situation = self._situation(args, kwargs)
        except Refused as error:
            refusal = error.refusal
        else:
            return self._call(situation)
        self._report(refusal)
        return self.function(*args, **kwargs)

    def is_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            signature = self._signatures.get(self._situation(args, kwargs).key)
        except Refused:
            return False
        return any(case.replay and case.replay(args, kwargs, True) is True for case in (signature or Signature()).cases)

    def wait(self) -> None:
        with self._lock:
            jobs = [case.job for signature in self._signatures.values() for case in signature.cases if case.job]
        futures.wait(jobs)
        self._raise_failure()

    def _call(self, situation: Situation) -> Any:
        key = situation.key
        with self._lock:
            for used in (self._latest_key, key):
                if signature := self._signatures.get(used):
                    self._signatures.move_to_end(used)
        if signature and (result := self._replay(key, signature.cases, situation)) is not MISS:
            return result
        with self._lock:
            sighting = self._policy.see(key)
        if signature and sighting.is_promising:
            started = self._compile(signature, situation, sighting)
            if not self.options.background and (result := self._replay(key, started, situation)) is not MISS:
                return result
        if signature and signature.refusal:
            self._report(signature.refusal)
        elif sighting.is_promising and not (signature and any(c.job and not c.job.done() for c in signature.cases)):
            return self._record(key, situation, sighting)
        elif self._policy.repeats_rarely(sighting.family) and not self._warned:
            self._report(Refusal(f"it rarely repeats a signature, as now in {self._novelty(key)}", Remedy.RARE))
        return self.function(*situation.args, **situation.kwargs)

    def _situation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Situation:
        modes = current_modes()
        with compat.without_torch_function():
            arguments = walk_arguments(args, kwargs)
            roots = [self.function, *(x for x in arguments.opaque if isinstance(x, torch.nn.Module | FunctionType))]
            watches = [*map(self._watch, roots), *(watch for watch in self._found if watch.root.get() is not None)]
            return Situation(args, kwargs, modes, arguments, [Watched(watch, *watch.refresh()) for watch in watches])

    def _watch(self, root: Any) -> Watch:
        watch = self._watches.get(id(root))
        if watch is None or watch.root.get() is not root:
            watch = Watch(root)
            with self._lock:
                living = {key: other for key, other in self._watches.items() if other.root.get() is not None}
                watch = living.setdefault(id(root), watch)
                self._watches = living
        return watch

    def _replay(self, key: tuple[Any, ...], cases: list[Case], situation: Situation) -> Any:
        for case in cases:
            if case.replay and (result := case.replay(situation.args, situation.kwargs)) is not MISS:
                with self._lock:
                    if key in self._signatures and not self._failures:
                        self.latest, self.latest_case, self._latest_key = case.replay, case, key
                return result
        return MISS

    def _record(self, key: tuple[Any, ...], situation: Situation, sighting: Sighting) -> Any:
        cause, source = self._cause(key), caller_line()
        logger.info("jit records %s: %s, called from %s", self._name(), cause, source)
        if cause not in (_FIRST, _SECOND):
            self.logbook.recompiles.append(Recompile(self._name(), cause, source))
        known, earlier = len(situation.watched), self._signatures.get(key)
        outcome = record(self.function, situation, has_doubts=bool(earlier and earlier.doubters))
        with self._lock, compat.without_torch_function():
            if len(situation.watched) > known:
                self._found = [each.watch for each in situation.watched if each.watch not in self._watches.values()]
                self._policy.rename(sighting, key := situation.key)
            self._recorded_key = key
            signature = self._signatures.setdefault(key, Signature())
            while len(self._signatures) > self.options.signature_cache_size:
                self._evict()
            signature.recordings += 1
            if outcome.recording:
                refusal = signature.add(outcome.recording, situation, sighting)
            else:
                refusal = self._judge(outcome, signature, sighting)
            if signature.recordings >= MAX_RECORDINGS:
                signature.refusal = signature.refusal or refusal
        if refusal:
            self._report(refusal)
        elif self.options.background:
            self._compile(signature, situation, sighting)
        return outcome.result

    def _judge(self, outcome: Outcome, signature: Signature, sighting: Sighting) -> Refusal | None:
        """How far a refusal reaches: this call, its signature, or its family."""
        family = sighting.family
        if outcome.may_pass and not family.forgiven and outcome.trace:
            family.forgiven, family.has_just_set_up = True, True
            family.recorded.add(outline(outcome.trace, with_numbers=True))
            return None
        if not outcome.depends_on_data and not (outcome.may_pass and threading.active_count() > 1):
            signature.refusal = outcome.refusal
        if not self.strict and not outcome.depends_on_data:
            family.novelties += PATIENCE // 2
        return outcome.refusal

    def _compile(self, signature: Signature, situation: Situation, sighting: Sighting) -> list[Case]:
        """Start on the cases that are due. In the foreground they are done on return."""
        started = []
        for case in signature.cases:
            with self._lock:
                if case.is_obsolete:
                    signature.drop(case)
                    signature.recordings = max(0, signature.recordings - 2)
                    continue
                if not case.is_confirmed or case.job or case.replay:
                    continue
                self._policy.reward(sighting.family)
                started.append(case)
                options = replace(self.options, logbook=self.logbook)
                build = partial(self._build, signature, case, case.builder(situation, options, sighting.family.budget))
                if self.options.background:
                    self._worker = self._worker or futures.ThreadPoolExecutor(1, "fusewright-jit")
                    case.job = self._worker.submit(build)
                    continue
                job = case.job = futures.Future()
            try:
                build()
            finally:
                case.job = None
                job.set_result(None)
        return started

    def _build(self, signature: Signature, case: Case, build: Callable[[], None]) -> None:
        try:
            build()
        except Unsupported as error:
            with self._lock:
                signature.drop(case)
                signature.refusal = Refusal(str(error), Remedy.UNSUPPORTED)
        except Exception as error:
            if not self.options.background:
                raise
            with self._lock:
                # The next call must leave the hot path in order to raise this. A later one tries again.
                self._failures.append(error)
                self.latest, case.job = miss, None

    def _raise_failure(self) -> None:
        with self._lock:
            if self._failures:
                raise self._failures.pop(0)

    def _evict(self) -> None:
        key, signature = self._signatures.popitem(last=False)
        for case in signature.cases:
            if case.job and self.options.background:
                case.job.cancel()
        if key == self._latest_key:
            self.latest, self.latest_case, self._latest_key = miss, None, None

    def forget_threads(self) -> None:
        """In the child of a fork, which has neither the other threads nor their work."""
        self._lock, self._worker = threading.RLock(), None
        for signature in self._signatures.values():
            for case in signature.cases:
                case.job = None

    def _report(self, refusal: Refusal) -> None:
        cause, remedy, source = refusal
        if remedy in self._warned and not self.strict:
            return
        why = f"because {cause} ({source or self._definition()}). {remedy.value}"
        if self.strict:
            raise Unsupported(f"jit cannot compile {self._name()}, {why}")
        self._warned.add(remedy)
        warnings.warn(f"jit runs {self._name()} eagerly, {why}", FusewrightWarning, stacklevel=_user_stack_level())

    def _name(self) -> str:
        return getattr(self.function, "__qualname__", type(self.function).__name__)

    def _definition(self) -> str:
        function = self.function.forward if isinstance(self.function, torch.nn.Module) else self.function
        code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else "no source"

    def _cause(self, key: tuple[Any, ...]) -> str:
        if signature := self._signatures.get(key):
            if any(not case.is_confirmed for case in signature.cases):
                return _SECOND
            return "a value read from a tensor, a captured tensor or the aliasing of tensors has changed"
        return f"a change in {self._novelty(key)}" if self._recorded_key else _FIRST

    def _novelty(self, key: tuple[Any, ...]) -> str:
        (old_modes, old_tokens, old_states), (modes, tokens, states) = self._recorded_key or key, key
        if old_modes != modes:
            return mode_difference(old_modes)
        changes = [difference(old_tokens, tokens, ARGUMENT_ROOTS)]
        changed = ((a, b) for a, b in zip(old_states, states, strict=False) if a is not b)
        changes += [difference(a.tokens, b.tokens, b.roots) for a, b in changed]
        return next(filter(None, changes), "the set of signatures that are cached")


def _user_stack_level() -> int:
    level, frame, folder = 0, inspect.currentframe(), os.path.dirname(__file__)
    while frame and frame.f_code.co_filename.startswith(folder):
        level, frame = level + 1, frame.f_back
    return level


def _after_fork() -> None:
    for dispatcher in _dispatchers:
        dispatcher.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
