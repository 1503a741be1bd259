"""Decides for each call that misses the hot path: another program, a compilation, a recording or plain eager."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import CheckError, Unsupported
from fusewright.frontend.jit.compare import audit_failure, is_current, outline
from fusewright.frontend.jit.hot_path import EVEN_IF_UNREADY, MISS, miss
from fusewright.frontend.jit.messages import Messages, novelty
from fusewright.frontend.jit.modes import current_modes
from fusewright.frontend.jit.obstacle import Obstacle, Refused, Remedy
from fusewright.frontend.jit.patterns import Labels, OnlyTheseSizes, Pattern, pattern_key
from fusewright.frontend.jit.policy import PATIENCE, Policy, Sighting
from fusewright.frontend.jit.recording import Lessons, Outcome, is_recording, record
from fusewright.frontend.jit.situation import Situation, Watched
from fusewright.frontend.jit.sized import SizedPrograms
from fusewright.frontend.jit.structure import Walk
from fusewright.frontend.jit.versions import MAX_RECORDINGS, Signature, Version
from fusewright.frontend.jit.watch import Watch
from fusewright.frontend.recorder import caller_line
from fusewright.options import Options
from fusewright.runtime import background
from fusewright.runtime.inspect.logbook import Logbook, Recompile, logger

# A function that writes to ever new places, such as an attribute for each step, is not followed beyond this many.
MAX_CARRIED = 64
_FIRST, _SECOND = "the first call", "a second run, to confirm the first"
_dispatchers: "weakref.WeakSet[Dispatcher]" = weakref.WeakSet()


class Dispatcher:
    """The lock guards bookkeeping only. It is never held while the user's code or the compiler runs."""

    def __init__(self, function: Callable[..., Any], options: Options, strict: bool, dynamic: bool | None) -> None:
        self.function, self.options, self.strict, self.dynamic = function, options, strict, dynamic
        self._lock = threading.RLock()
        self._signatures: OrderedDict[tuple[Any, ...], Signature] = OrderedDict()
        self._patterns: OrderedDict[tuple[Any, ...], Pattern] = OrderedDict()
        self.reset()
        self.logbook = Logbook(self._messages.name)
        _dispatchers.add(self)

    def reset(self) -> None:
        with self._lock:
            self.latest: Callable[..., Any] = miss  # the hot path that ran last
            self.latest_version: Version | None = None
            self._latest_key: Any = None
            self._latest_pattern: Pattern | None = None
            self._evict(0)
            self._policy = Policy(self.options.signature_cache_size)
            self._watches: dict[int, Watch] = {}
            self._lessons = Lessons()
            self._messages = Messages(self.function, self.strict)
            self._recorded_key: Any = None
            self._failures: list[BaseException] = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_recording():
            return self.function(*args, **kwargs)
        self._raise_failure()
        for version in self._latest_pattern.versions if self._latest_pattern else ():
            # Calls go back and forth between these, as between one row and many. A walk takes longer than all of them.
            if (run := version.run) and run is not self.latest and (result := run(args, kwargs)) is not MISS:
                self._remember(None, version)
                return result
        try:
            situation = self._situation(args, kwargs)
        except Refused as error:
            obstacle = error.obstacle
        else:
            return self._call(situation)
        self._messages.report(obstacle, args, kwargs)
        return self.function(*args, **kwargs)

    def is_compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            situation = self._situation(args, kwargs)
        except Refused:
            return False
        holders = (self._signatures.get(situation.key), self._patterns.get(pattern_key(situation)))
        return any(each and _fitting(each.versions, situation, True) for each in holders)

    def wait(self) -> None:
        with self._lock:
            jobs = [version.job for version in self._versions() if version.job]
        futures.wait(jobs)
        self._raise_failure()

    def _versions(self) -> list[Version]:
        holders: list[Signature | Pattern] = [*self._signatures.values(), *self._patterns.values()]
        return [version for each in holders for version in each.versions]

    def _call(self, situation: Situation) -> Any:
        key = situation.key
        with self._lock:
            for used in (self._latest_key, key):
                if signature := self._signatures.get(used):
                    self._signatures.move_to_end(used)
        if signature and (result := self._run_compiled(key, signature.versions, situation)) is not MISS:
            return result
        pattern = None if self.dynamic is False else self._pattern(situation)
        # A signature that comes again before its pattern has been compiled may be one of a few fixed ones.
        if pattern and pattern.versions and (self.dynamic or not signature or pattern.is_in_use):
            if (result := self._run_compiled(None, pattern.versions, situation)) is not MISS:
                pattern.is_in_use, self._latest_pattern = True, None if self.options.audit else pattern
                return result
            if self.options.background and (pattern.is_busy or _fitting(pattern.versions, situation, EVEN_IF_UNREADY)):
                return self.function(*situation.args, **situation.kwargs)
            pattern.miss()
        if pattern and pattern.is_rehearsing and not signature:  # another thread is about to provide a version
            return self.function(*situation.args, **situation.kwargs)
        with self._lock:
            sighting = self._policy.see(key)
            if pattern and sighting.is_new:
                pattern.see(situation)
        if signature and sighting.is_promising:
            started = self._compile(signature, situation, sighting)
            if pattern and started:
                pattern.has_repeated = True
            if not self.options.background and (result := self._run_compiled(key, started, situation)) is not MISS:
                return result
        if signature and signature.obstacle:
            self._messages.report(signature.obstacle, situation.args, situation.kwargs)
        elif not (signature and any(each.job and not each.job.done() for each in signature.versions)):
            is_open = (
                pattern and (sighting.is_promising or pattern.versions) and not (signature and signature.is_rehearsed)
            )
            labels = pattern.labels(situation, self.dynamic) if pattern and is_open else {}
            if pattern and labels:
                with pattern.rehearsing():
                    return self._record(key, situation, sighting, pattern, labels)
            if sighting.is_promising:
                return self._record(key, situation, sighting, None, {})
            if self._policy.repeats_rarely(sighting.family) and not self._messages.warned:
                self._messages.report(self._rarity(key, pattern), situation.args, situation.kwargs)
        return self.function(*situation.args, **situation.kwargs)

    def _rarity(self, key: tuple[Any, ...], pattern: Pattern | None) -> Obstacle:
        cause = f"it rarely repeats a signature, as now in {novelty(self._recorded_key or key, key)}"
        if pattern and pattern.why:
            return Obstacle(f"{cause}, and no one program can serve all sizes: {pattern.why}", Remedy.SIZES)
        return Obstacle(cause, Remedy.STATIC if pattern is None and "shape" in cause else Remedy.RARE)

    def _situation(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Situation:
        modes = current_modes()
        with compat.without_torch_function():
            arguments = Walk()
            arguments.visit(args)
            arguments.visit(kwargs)
            roots = [self.function, *(x for x in arguments.opaque if isinstance(x, torch.nn.Module | FunctionType))]
            found = [watch for watch in self._lessons.modules if watch.root.get() is not None]
            watched = list(map(Watched.now, [*map(self._watch, roots), *found]))
            carried = [variable for each in watched for variable in each.snapshot.carried]
            arguments.visit(tuple(variable.get() for variable in carried))
            return Situation(args, kwargs, modes, arguments, carried, watched)

    def _watch(self, root: Any) -> Watch:
        watch = self._watches.get(id(root))
        if watch is None or watch.root.get() is not root:
            watch = Watch(root, self._lessons.carried)
            with self._lock:
                living = {key: other for key, other in self._watches.items() if other.root.get() is not None}
                watch = living.setdefault(id(root), watch)
                self._watches = living
        return watch

    def _pattern(self, situation: Situation) -> Pattern:
        key = pattern_key(situation)
        with self._lock:
            pattern = self._patterns[key] = self._patterns.pop(key, Pattern())
            self._evict(self.options.signature_cache_size)
        return pattern

    def _run_compiled(self, key: tuple[Any, ...] | None, versions: list[Version], situation: Situation) -> Any:
        """`key` is that of the signature, if the versions are a signature's."""
        if self.options.audit:
            found = _fitting(versions, situation, EVEN_IF_UNREADY)
            return MISS if found is None else self._audit(*found, situation)
        for version in versions:
            run = version.run if is_current(version.recording) else None
            if run and (result := run(situation.args, situation.kwargs)) is not MISS:
                self._remember(key, version)
                return result
        return MISS

    def _remember(self, key: tuple[Any, ...] | None, version: Version) -> None:
        with self._lock:
            self._messages.has_compiled = True
            if (key is None or key in self._signatures) and not self._failures and version.run:
                self.latest, self.latest_version, self._latest_key = version.run, version, key

    def _audit(self, version: Version, names: dict[str, Any], situation: Situation) -> Any:
        is_general = version.recording.generality is not None
        outcome = record(self.function, situation, self._lessons, threading.active_count() > 1, logs_calls=is_general)
        with compat.without_torch_function():
            obstacle = audit_failure(version.recording, names, outcome)
        if obstacle:
            where = obstacle.source or self._messages.definition()
            raise CheckError(
                f"The program for {self._messages.name} differs from this eager call: {obstacle.cause} ({where}). "
                "Something that jit does not watch has changed, such as a plain global. Call reset() after that."
            )
        return outcome.result

    def _record(
        self, key: tuple[Any, ...], situation: Situation, sighting: Sighting, pattern: Pattern | None, labels: Labels
    ) -> Any:
        name, cause, source = self._messages.name, self._cause(key), caller_line()
        logger.info("jit records %s: %s, called from %s", name, cause, source)
        if cause not in (_FIRST, _SECOND):
            self.logbook.recompiles.append(Recompile(name, cause, source))
        known, earlier = len(situation.watched), self._signatures.get(key)
        outcome = record(self.function, situation, self._lessons, bool(earlier and earlier.doubters), bool(labels))
        with self._lock, compat.without_torch_function():
            if len(situation.watched) > known:
                own = self._watches.values()
                self._lessons.modules = [each.watch for each in situation.watched if each.watch not in own]
                self._policy.rename(sighting, key := situation.key)
                labels = {}
            self._recorded_key = key
            signature = self._signatures.setdefault(key, Signature())
            self._evict(self.options.signature_cache_size)
            signature.recordings += 1
            if outcome.recording:
                obstacle = signature.add(outcome.recording, situation, sighting)
            else:
                obstacle = self._judge(outcome, signature, sighting, situation)
            if signature.recordings >= MAX_RECORDINGS:
                signature.obstacle = signature.obstacle or obstacle
        if obstacle:
            if pattern and labels:
                pattern.fail(obstacle.cause)
            self._messages.report(obstacle, situation.args, situation.kwargs)
            return outcome.result
        recording = outcome.recording
        if pattern and labels and recording and not (recording.doubt or recording.is_provisional):
            self._generalize(pattern, situation, outcome, labels)
            signature.is_rehearsed = not (self.dynamic or pattern.is_in_use) or pattern.why is not None
        if self.options.background:
            self._compile(signature, situation, sighting)
        return outcome.result

    def _generalize(self, pattern: Pattern, situation: Situation, outcome: Outcome, labels: Labels) -> None:
        """Give the pattern a version for the sizes around those of this call."""
        from fusewright.frontend.jit.rehearsal import rehearse  # it imports SymPy, which fixed shapes do without

        name = self._messages.name
        try:
            recording, pinned_at = rehearse(self.function, situation, outcome, labels, self.options.audit)
        except Unsupported as error:
            logger.info("jit cannot make one program of %s for many sizes, because %s", name, error)
            pattern.fail(str(error), 0.5 if isinstance(error, OnlyTheseSizes) else 1)
            return
        assert recording.generality
        logger.info(
            "jit has traced %s for all sizes with %s", name, " and ".join(recording.generality.conditions.required)
        )
        version = Version(recording)
        # `last_run` has to know at which sizes a program ran.
        options = replace(self.options, logbook=Logbook(name, self.logbook.recompiles, notes_runs=True))
        in_background = partial(self._start, version) if options.background and not options.audit else None
        programs = SizedPrograms(recording, options, in_background, partial(self._withdraw, pattern, version))
        version.serve_sizes(situation, programs)
        with self._lock:
            pattern.add(version, pinned_at)

    def _withdraw(self, pattern: Pattern, version: Version, error: Unsupported) -> None:
        logger.info("jit cannot compile %s for many sizes, because %s", self._messages.name, error)
        with self._lock:
            pattern.versions = [other for other in pattern.versions if other is not version]
            pattern.fail(str(error))
            self.latest, version.run = miss, None

    def _judge(
        self, outcome: Outcome, signature: Signature, sighting: Sighting, situation: Situation
    ) -> Obstacle | None:
        """How far an obstacle reaches: this call, its signature, or its family."""
        family, depends_on_data = sighting.family, bool(outcome.observer.reads)
        if outcome.may_pass and (self._learn_writes(outcome, not family.forgiven) or not family.forgiven):
            family.forgiven = True
            with suppress(Refused):  # the next call finds what this one has left
                family = self._policy.family(self._situation(situation.args, situation.kwargs).key)
            for each in (family, sighting.family):
                each.forgiven = each.has_just_set_up = True
                each.recorded.add(outline(outcome.observer.trace, with_numbers=True))
            return None
        if not depends_on_data and not (outcome.may_pass and threading.active_count() > 1):
            signature.obstacle = outcome.obstacle
        if not self.strict and not depends_on_data:
            family.novelties += PATIENCE // 2
        return outcome.obstacle

    def _learn_writes(self, outcome: Outcome, is_first_change: bool) -> bool:
        """Carry the places that the call has changed, where that is possible. Returns whether any is new."""
        carried = self._lessons.carried
        new = {place for state in outcome.watched_before for place in state.places_to_carry(is_first_change)} - carried
        if not new or len(carried) + len(new) > MAX_CARRIED:
            return False
        carried |= new
        for watch in self._watches.values():
            watch.renew()
        return True

    def _compile(self, signature: Signature, situation: Situation, sighting: Sighting) -> list[Version]:
        """Start on the versions that are due. In the foreground they are done on return."""
        started = []
        for version in signature.versions:
            with self._lock:
                if version.is_obsolete:
                    signature.drop(version)
                    signature.recordings = max(0, signature.recordings - 2)
                    continue
                if not version.is_confirmed or version.job or version.run or not is_current(version.recording):
                    continue
                self._policy.reward(sighting.family)
                started.append(version)
                options = replace(self.options, logbook=self.logbook)
                build = partial(self._build, signature, version, version.builder(situation, options))
                if self.options.background:
                    self._start(version, build)
                    continue
                job = version.job = futures.Future()
            try:
                build()
            finally:
                version.job = None
                job.set_result(None)
        return started

    def _build(self, signature: Signature, version: Version, build: Callable[[], None]) -> None:
        try:
            build()
        except Unsupported as error:
            with self._lock:
                signature.drop(version)
                signature.obstacle = Obstacle(str(error), Remedy.UNSUPPORTED)

    def _start(self, version: Version, work: Callable[[], None]) -> None:
        """Hand work to the background compiler, unless the version already has some there."""

        def job() -> None:
            try:
                work()
            except Exception as error:
                with self._lock:
                    # The next call must leave the hot path in order to raise this. A later one tries again.
                    self._failures.append(error)
                    self.latest, version.job = miss, None

        with self._lock:
            if not version.job or version.job.done():
                version.job = background.submit(job)

    def _raise_failure(self) -> None:
        with self._lock:
            if self._failures:
                raise self._failures.pop(0)

    def _evict(self, capacity: int) -> None:
        for table in (self._signatures, self._patterns):
            while len(table) > capacity:
                self._latest_pattern = None
                for version in table.popitem(last=False)[1].versions:
                    if version.job and self.options.background:
                        version.job.cancel()
                    if version is self.latest_version:
                        self.latest, self.latest_version, self._latest_key = miss, None, None

    def forget_threads(self) -> None:
        """In the child of a fork, which has neither the other threads nor their work."""
        self._lock = threading.RLock()
        for version in self._versions():
            version.job = None
        for pattern in self._patterns.values():
            pattern.is_rehearsing = False

    def _cause(self, key: tuple[Any, ...]) -> str:
        if signature := self._signatures.get(key):
            if any(not version.is_confirmed for version in signature.versions):
                return _SECOND
            return "a value read from a tensor, the aliasing of tensors, or something that it captures has changed"
        return f"a change in {novelty(self._recorded_key, key)}" if self._recorded_key else _FIRST


def _fitting(versions: list[Version], situation: Situation, dry: int) -> tuple[Version, dict[str, Any]] | None:
    """The version whose program this call would run, and the values of its symbols."""
    for version in versions:
        run = version.run if is_current(version.recording) else None
        if run and (names := run(situation.args, situation.kwargs, dry)) is not MISS:
            return version, names
    return None


def _after_fork() -> None:
    for dispatcher in _dispatchers:
        dispatcher.forget_threads()


os.register_at_fork(after_in_child=_after_fork)
