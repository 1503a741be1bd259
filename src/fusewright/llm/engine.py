"""What lasts from call to call for one model: its view, what the survey found, its programs and a workspace."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fusewright.errors import Unsupported
from fusewright.frontend.jit.modes import current_modes
from fusewright.frontend.jit.obstacle import Refused
from fusewright.frontend.jit.watch import Watch
from fusewright.llm import schedule
from fusewright.llm.anatomy import Anatomy
from fusewright.llm.programs import Programs
from fusewright.llm.survey import applies_soft_caps, survey
from fusewright.llm.view import private_view
from fusewright.llm.workspace import Capacity, Workspace
from fusewright.runtime.inspect.logbook import logger

# So many states of one model, such as its adapters, are remembered.
MAX_SURVEYS = 16


class Standing(NamedTuple):
    """A model as a call finds it."""

    anatomy: Anatomy
    identity: Any  # equal for as long as the graphs of earlier calls are right
    storages: list[Any]  # a graph holds only addresses, so the call keeps the weights alive


class Engine:
    """Calls in several threads share the programs, and each has a workspace of its own."""

    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        self._model, self._settings = model, settings
        self.reset()

    def reset(self) -> None:
        self.route = ""  # which way the latest call took, and why
        self.latest: list[Any] = []  # the jitted functions that it ran
        self._watch: Watch | None = None
        self._snapshot: Any = None
        self._finding: Anatomy | str = ""  # or why there is none
        self._findings: dict[Any, Anatomy | str] = {}
        self._programs = Programs(self._settings)
        self._capacities: set[Capacity] = set()  # that have programs
        self._idle: list[tuple[Any, Workspace]] = []  # one at most, with what it is for

    @property
    def is_multimodal(self) -> bool:
        return self._model.config.get_text_config(decoder=True) is not self._model.config

    def note(self, method: str, refusal: str | None = None, instead: str = "transformers' loop") -> None:
        way = f"went through {instead}, because {refusal}" if refusal else "ran on Fusewright's engine"
        self.route, self.latest = f"{type(self._model).__name__}.{method} {way}.", []
        logger.info("%s", self.route)

    def standing(self) -> Standing:
        """Raises `Unsupported` if the engine cannot run the model as it is now."""
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise Unsupported("autocast is on")
        try:
            modes = current_modes()
        except Refused as refusal:
            raise Unsupported(refusal.obstacle.cause) from None
        with self._programs.lock:
            self._watch = self._watch or Watch(self._model)
            snapshot, tensors = self._watch.refresh()
            if snapshot is not self._snapshot:
                self._idle, self._finding = [], self._look_again()
                self._snapshot, tensors = self._watch.refresh()
            if isinstance(self._finding, str):
                raise Unsupported(self._finding)
            identity = self._snapshot, [*map(torch.Tensor.data_ptr, tensors)], modes
            return Standing(self._finding, identity, [*map(torch.Tensor.untyped_storage, tensors)])

    def _look_again(self) -> Anatomy | str:
        try:
            view = private_view(self._model)
        except Unsupported as reason:
            return str(reason)
        key = Watch(view).refresh()[0].state
        if (finding := self._findings.get(key)) is None:
            try:
                finding = survey(self._model, view)
            except Unsupported as reason:
                finding = str(reason)
            self._findings = dict([*self._findings.items(), (key, finding)][-MAX_SURVEYS:])
        if not isinstance(finding, str):
            self._programs.stepper.adopt(view, finding.states, applies_soft_caps(self._model))
        return finding

    @contextmanager
    def workspace(self, standing: Standing, capacity: Capacity) -> Iterator[Workspace]:
        """The last call's if that is of the same size, since its graphs are ready. Any other is freed first."""
        device = standing.anatomy.device
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            stream = torch.cuda.current_stream() if device.type == "cuda" else None
            with self._programs.lock:
                capacity = min(filter(capacity.is_served_by, self._capacities), default=capacity)
                self._capacities.add(capacity)
                key = standing.identity, capacity, stream
                workspace, self._idle = next((each for made_for, each in self._idle if made_for == key), None), []
            workspace = workspace or Workspace(standing.anatomy, capacity, self._programs)
            size = workspace.page_count, workspace.table.shape
            try:
                yield workspace
            finally:
                self.latest = [function for each in workspace.routines() if each.runs for function in each.functions]
                if stream is not None:  # steps that were queued past the end still write to the host's memory
                    stream.synchronize()
        if (workspace.page_count, workspace.table.shape) == size and workspace.nbytes <= schedule.KEPT_BYTES:
            self._idle = [(key, workspace)]
