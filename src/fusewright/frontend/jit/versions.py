"""The recordings of one signature, each on its way to a program."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fusewright import compat
from fusewright.frontend.jit.compare import circumstances, disagreement, is_current, outline
from fusewright.frontend.jit.hot_path import HotPath, OverlapTest
from fusewright.frontend.jit.naming import Recording
from fusewright.frontend.jit.obstacle import Obstacle, Remedy
from fusewright.frontend.jit.policy import Sighting
from fusewright.frontend.jit.situation import Situation, Watched
from fusewright.frontend.jit.sized import SizedPrograms
from fusewright.frontend.jit.structure import tensor_kind
from fusewright.frontend.jit.traits import stand_in
from fusewright.lower.trace import tensor_refs
from fusewright.options import Options
from fusewright.runtime.compiled import Compiled

# For one signature: how many aliasing patterns and read values get a recording of their own.
MAX_VERSIONS = 8
# Two recordings for each version, and some for calls that were refused for their values alone.
MAX_RECORDINGS = 3 * MAX_VERSIONS
# With other threads about, a function is blamed for moving a shared random generator only after this many times.
MAX_DOUBTS = 3


class Version:
    """One recording. It is confirmed by a second one, then compiled, and then has a hot path to `run`."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.is_confirmed = False
        self.job: Future[None] | None = None
        self.run: Callable[..., Any] | None = None
        self.has_run: Callable[[], bool] = bool  # of one for many sizes
        self.programs: Callable[[], list[Compiled]] = list  # those that its latest call ran

    @property
    def is_obsolete(self) -> bool:
        """Whether a tensor that only the recording knows of has died or changed its kind."""
        return any((t := each.tensor()) is None or tensor_kind(t) != each.kind for each in self.recording.hidden)

    def tensors(self, situation: Situation) -> dict[str, Any]:
        hidden = {f"h[{index}]": source.tensor() for index, source in enumerate(self.recording.hidden)}
        beyond = self.recording.beyond
        return situation.named_tensors(beyond and Watched.now(beyond[0])) | hidden

    def builder(self, situation: Situation, options: Options) -> Callable[[], None]:
        """The slow part of compiling, for any thread. The guards are made here, under the caller's modes."""
        recording, tensors = self.recording, self.tensors(situation)
        path = HotPath(recording, situation)
        with compat.without_torch_function():
            for ref in (ref for probe in recording.probes for ref in probe.made):
                tensors[recording.names[ref.storage]] = stand_in(ref, ref.device)

        def build() -> None:
            programs = []
            with compat.without_torch_function():
                for trace in (*(probe.trace for probe in recording.probes), recording.trace):
                    compiled = Compiled(trace, options)
                    compiled.prepare(*(tensors[recording.names[ref.storage]] for ref in tensor_refs(trace.inputs)))
                    programs.append(compiled)
            path.connect([compiled.run for compiled in programs])
            self.run, self.programs = path.function, programs.copy

        return build

    def serve_sizes(self, situation: Situation, programs: SizedPrograms) -> None:
        """A recording that holds for many sizes has its hot path at once. That compiles each program as it needs it."""
        path = HotPath(self.recording, situation)
        path.connect_sized(programs)
        self.run, self.programs = path.function, programs.used
        self.has_run = programs.has_run


class Signature:
    def __init__(self) -> None:
        self.versions: list[Version] = []  # replaced, never changed in place: other threads read it without a lock
        self.recordings = 0
        self.is_rehearsed = False  # and another rehearsal would bring nothing new
        self.doubters: list[int] = []  # the threads of the recordings that had a doubt
        self.obstacle: Obstacle | None = None  # once set, nothing more is recorded

    def drop(self, version: Version) -> None:
        self.versions = [other for other in self.versions if other is not version]

    def add(self, recording: Recording, situation: Situation, sighting: Sighting) -> Obstacle | None:
        version, family = Version(recording), sighting.family
        if recording.written:
            test, tensors = OverlapTest(recording), version.tensors(situation)
            if not test([tensors[name] for name in test.names]):
                return Obstacle("it writes to memory that two separate storages share", Remedy.MEMORY)
        if recording.doubt:
            self.doubters.append(threading.get_ident())
            if self.doubters.count(threading.get_ident()) >= MAX_DOUBTS or threading.active_count() == 1:
                self.obstacle = recording.doubt
                return self.obstacle
        alike = (each for each in self.versions if circumstances(each.recording) == circumstances(recording))
        twin = next((each for each in alike if is_current(each.recording)), None)
        is_doubtful = recording.doubt or recording.is_provisional
        if twin is None:
            if len(self.versions) == MAX_VERSIONS:  # those for an earlier state of the surroundings make room
                self.versions = [each for each in self.versions if is_current(each.recording)]
                self.recordings = min(self.recordings, 2 * len(self.versions) + 1)
            if len(self.versions) == MAX_VERSIONS:
                return self.give_up(recording)
            # If the call before this one went unrecorded, the same ops for other shapes stand in for its recording.
            numbered = outline(recording.trace, with_numbers=True)
            if sighting.count > 1 and self.recordings == 1 and not (family.is_unstable or is_doubtful):
                version.is_confirmed = (
                    numbered in family.recorded or outline(recording.trace, False) in family.confirmed
                )
            if len(family.recorded) < MAX_RECORDINGS:
                family.recorded.add(numbered)
            self.versions = [*self.versions, version]
        elif recording.is_provisional or (twin.recording.beyond != recording.beyond and not twin.is_confirmed):
            self.versions = [*(each for each in self.versions if each is not twin), version]
        elif obstacle := disagreement(twin.recording, recording):
            self.drop(twin)
            if len(recording.hidden) > len(twin.recording.hidden):  # the first call filled a cache, like `lru_cache`
                self.versions = [*self.versions, version]
                return None
            family.is_unstable, self.obstacle, self.versions = True, obstacle, []
            return obstacle
        elif not recording.doubt:
            twin.is_confirmed = True
            if len(family.confirmed) < MAX_RECORDINGS:
                family.confirmed.add(outline(recording.trace, False))
        return self.give_up(recording) if self.recordings >= MAX_RECORDINGS else None

    def give_up(self, recording: Recording) -> Obstacle:
        if recording.probes:
            known = [probe.read.outcome for version in self.versions[:1] for probe in version.recording.probes]
            varying = (probe for probe in recording.probes if probe.read.outcome not in known)
            source = next(varying, recording.probes[0]).read.call.source
            self.obstacle = Obstacle("a value that it reads from a tensor keeps changing", Remedy.VALUE, source)
        else:
            self.obstacle = Obstacle("the way in which its tensors share memory keeps changing", Remedy.ALIASING)
        return self.obstacle
