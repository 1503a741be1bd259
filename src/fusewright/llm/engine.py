"""What lasts from call to call for one model: its view, what the survey found, its programs and a workspace."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from fusewright.errors import Unsupported
from fusewright.frontend.jit import jit
from fusewright.frontend.jit.watch import Watch
from fusewright.llm.anatomy import Anatomy
from fusewright.llm.step import StepInputs, Stepper
from fusewright.llm.survey import applies_soft_caps, survey
from fusewright.llm.view import private_view
from fusewright.llm.workspace import Capacity, Workspace
from fusewright.runtime.inspect.logbook import logger

# `jit` records twice, and once more if the first call sets something up. The call after that compiles.
MAX_WARM_UP_CALLS = 4
# So many states of one model, such as its adapters, are remembered.
MAX_SURVEYS = 16


class Engine:
    """Calls in several threads share the programs, and each has a workspace of its own."""

    def __init__(self, model: Any, settings: Mapping[str, Any]) -> None:
        self._model = model
        self._settings = {name: value for name, value in settings.items() if name != "dynamic"}
        self._lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        self.route = ""  # which way the latest call took, and why
        self.latest: dict[Any, Any] = {}  # the jitted functions that it ran
        self._watch: Watch | None = None
        self._snapshot: Any = None
        self._finding: Anatomy | str = ""  # or why there is none
        self._findings: dict[Any, Anatomy | str] = {}
        self._stepper = Stepper()
        self._functions: dict[Any, Any] = {}
        self._idle: dict[Any, Workspace] = {}

    def note(self, method: str, refusal: str | None = None, instead: str = "transformers' loop") -> None:
        way = f"went through {instead}, because {refusal}" if refusal else "ran on Fusewright's engine"
        self.route, self.latest = f"{type(self._model).__name__}.{method} {way}.", {}
        logger.info("%s", self.route)

    def anatomy(self) -> Anatomy:
        """Of the model as it is now. Raises `Unsupported` if the engine cannot run it."""
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            raise Unsupported("autocast is on")
        with self._lock:
            self._watch = self._watch or Watch(self._model)
            if self._watch.refresh()[0] is not self._snapshot:
                self._finding = self._look_again()
                self._snapshot = self._watch.refresh()[0]
            if isinstance(self._finding, str):
                raise Unsupported(self._finding)
            return self._finding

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
            self._stepper.adopt(view, finding.states, applies_soft_caps(self._model))
        return finding

    @contextmanager
    def workspace(self, anatomy: Anatomy, capacity: Capacity) -> Iterator[Workspace]:
        """The last call's if it is of the same size. Any other is freed first, so a large cache does not linger."""
        stream = torch.cuda.current_stream(anatomy.device) if anatomy.device.type == "cuda" else None
        key = anatomy, capacity, stream
        with self._lock:
            workspace, self._idle = self._idle.get(key), {}
        workspace = workspace or Workspace(anatomy, capacity)
        size = workspace.page_count, workspace.table.shape
        try:
            yield workspace
        finally:
            workspace.end()
        if (workspace.page_count, workspace.table.shape) == size:
            self._idle = {key: workspace}

    def step_program(self, inputs: StepInputs) -> Callable[[StepInputs], None]:
        return self.compiled(inputs.size, self._stepper, inputs)

    def compiled(self, name: Any, function: Callable[..., Any], idle_inputs: Any) -> Any:
        """`function`, jitted and ready for inputs like these, on which it does no harm."""
        with self._lock:
            if name not in self._functions:
                self._functions[name] = jit(function, **self._settings)
            jitted = self.latest[name] = self._functions[name]
            for _ in range(0 if self._settings.get("background") else MAX_WARM_UP_CALLS):
                if jitted.is_compiled(idle_inputs):
                    break
                jitted(idle_inputs)
        return jitted
