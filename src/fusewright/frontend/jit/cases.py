"""The recordings of one signature, each on its way to a compiled replay."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from fusewright import compat
from fusewright.frontend.jit.budget import KernelBudget
from fusewright.frontend.jit.compare import circumstances, disagreement, outline
from fusewright.frontend.jit.policy import Sighting
from fusewright.frontend.jit.recording import Recording, Situation
from fusewright.frontend.jit.refusal import Refusal, Remedy
from fusewright.frontend.jit.replay import OverlapTest, Replay
from fusewright.frontend.jit.structure import tensor_kind
from fusewright.frontend.jit.traits import stand_in
from fusewright.lower.trace import tensor_refs
from fusewright.options import Options
from fusewright.runtime.inspect.tap import Tap

# For one signature: how many aliasing patterns and read values get a recording of their own.
MAX_CASES = 8
# Two recordings for each case, and some for calls that were refused for their values alone.
MAX_RECORDINGS = 3 * MAX_CASES
# With other threads about, a function is blamed for moving a shared random generator only after this many times.
MAX_DOUBTS = 3


class Case:
    """One recording. It is confirmed by a second one, then compiled, and then has a `replay`."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.is_confirmed = False
        self.job: Future[None] | None = None
        self.replay: Callable[..., Any] | None = None
        self.taps: list[Tap] = []  # of its programs

    @property
    def is_obsolete(self) -> bool:
        """Whether a tensor that only the recording knows of has died or changed its kind."""
        return any((t := each.tensor()) is None or tensor_kind(t) != each.kind for each in self.recording.hidden)

    def tensors(self, situation: Situation) -> dict[str, Any]:
        hidden = {f"h[{index}]": source.tensor() for index, source in enumerate(self.recording.hidden)}
        return situation.named_tensors() | hidden

    def builder(self, situation: Situation, options: Options, budget: KernelBudget) -> Callable[[], None]:
        """The slow part of compiling, for any thread. The guards are made here, under the caller's modes."""
        recording, tensors = self.recording, self.tensors(situation)
        replay = Replay(recording, situation)
        with compat.without_torch_function():
            for ref in (ref for probe in recording.probes for ref in probe.made):
                tensors[recording.names[ref.storage]] = stand_in(ref, ref.device)

        def build() -> None:
            runs, taps = [], []
            with compat.without_torch_function():
                for trace in (*(probe.trace for probe in recording.probes), recording.trace):
                    compiled = budget.compile(trace, options)
                    compiled.prepare(*(tensors[recording.names[ref.storage]] for ref in tensor_refs(trace.inputs)))
                    runs.append(compiled.run)
                    taps.append(compiled.tap)
            replay.connect(runs)
            self.replay, self.taps = replay.function, taps

        return build


class Signature:
    def __init__(self) -> None:
        self.cases: list[Case] = []  # replaced, never changed in place: other threads read it without a lock
        self.recordings = 0
        self.doubters: list[int] = []  # the threads of the recordings that had a doubt
        self.refusal: Refusal | None = None  # once set, nothing more is recorded

    def drop(self, case: Case) -> None:
        self.cases = [other for other in self.cases if other is not case]

    def add(self, recording: Recording, situation: Situation, sighting: Sighting) -> Refusal | None:
        case, family = Case(recording), sighting.family
        if recording.written:
            test, tensors = OverlapTest(recording), case.tensors(situation)
            if not test([tensors[name] for name in test.names]):
                return Refusal("it writes to memory that two separate storages share", Remedy.MEMORY)
        if recording.doubt:
            self.doubters.append(threading.get_ident())
            if self.doubters.count(threading.get_ident()) >= MAX_DOUBTS or threading.active_count() == 1:
                self.refusal = recording.doubt
                return self.refusal
        twin = next((each for each in self.cases if circumstances(each.recording) == circumstances(recording)), None)
        if twin is None:
            if len(self.cases) == MAX_CASES:
                return self.give_up(recording)
            # If the call before this one went unrecorded, the same ops for other shapes stand in for its recording.
            numbered = outline(recording.trace, with_numbers=True)
            if sighting.count > 1 and self.recordings == 1 and not (family.is_unstable or recording.doubt):
                case.is_confirmed = numbered in family.recorded or outline(recording.trace, False) in family.confirmed
            if len(family.recorded) < MAX_RECORDINGS:
                family.recorded.add(numbered)
            self.cases = [*self.cases, case]
        elif refusal := disagreement(twin.recording, recording):
            self.drop(twin)
            if len(recording.hidden) > len(twin.recording.hidden):  # the first call filled a cache, like `lru_cache`
                self.cases = [*self.cases, case]
                return None
            family.is_unstable, self.refusal, self.cases = True, refusal, []
            return refusal
        elif not recording.doubt:
            twin.is_confirmed = True
            if len(family.confirmed) < MAX_RECORDINGS:
                family.confirmed.add(outline(recording.trace, False))
        return self.give_up(recording) if self.recordings >= MAX_RECORDINGS else None

    def give_up(self, recording: Recording) -> Refusal:
        if recording.probes:
            known = [probe.read.outcome for case in self.cases[:1] for probe in case.recording.probes]
            varying = (probe for probe in recording.probes if probe.read.outcome not in known)
            source = next(varying, recording.probes[0]).read.call.source
            self.refusal = Refusal("a value that it reads from a tensor keeps changing", Remedy.VALUE, source)
        else:
            self.refusal = Refusal("the way in which its tensors share memory keeps changing", Remedy.RARE)
        return self.refusal
