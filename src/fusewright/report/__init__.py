"""What the compiler did: explain, profile, the HTML page and the command line.

Running a function for a report    `subject`, with `state`
What is said about it              `collect` and `work` fill a `model`; `timing` adds to it
Showing it                         `shown`, through `text` and `page/`
The `fusewright` command           `cli`, with `commands`, `bench` and `saved`

Each is imported when it is first needed, since few programs ask for a report.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright.report.shown import Report


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """The kernels and fallbacks of a call, and why each cut and each copy is there.

    `fn` is a function or a module, compiled or not. It is run a few times, with a backward pass if its results need
    gradients. Its arguments, the model and the random generators are then put back as they were.
    """
    return _report(fn, args, kwargs, timed=False)


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """As `explain`, with the time of the call, of the host and of each kernel, and how near the limit each one is."""
    return _report(fn, args, kwargs, timed=True)


def last_run(fn: Callable[..., Any], /) -> "Report":
    """The kernels, parameters and launch sizes of a compiled function's latest compiled call. It runs nothing."""
    from fusewright.aot.loaded import Loaded
    from fusewright.frontend.journal import latest_taps
    from fusewright.report.collect import collect
    from fusewright.report.subject import generation_of, jit_functions, name_of

    jitted = jit_functions(_checked(fn))
    taps = next((each.latest_taps for each in jitted if each.latest_taps), []) if jitted else latest_taps(fn)
    if isinstance(fn, Loaded):
        taps = sorted((tap for tap in fn._logbook.taps if tap.latest[0]), key=lambda tap: tap.latest[0])[-1:]
    route, parts = generation_of(getattr(fn, "generate", fn))
    taps = taps or [tap for part in parts for function in jit_functions(part) for tap in function.latest_taps]
    report = collect(name_of(fn), (action for tap in taps for action in tap.latest_actions()))
    report.remark = route
    return report


def _checked(fn: Any) -> Any:
    if not callable(fn):
        raise TypeError(f"A report is about a function or a module, not a {type(fn).__name__}.")
    return fn


def _report(fn: Callable[..., Any], args: Any, kwargs: Any, timed: bool) -> "Report":
    from fusewright.aot.loaded import Loaded
    from fusewright.report.collect import collect
    from fusewright.report.eager_work import eager_ops
    from fusewright.report.state import SavedState
    from fusewright.report.subject import Subject
    from fusewright.report.timing import measure

    own = dict(fn.state) if isinstance(fn, Loaded) else _checked(fn)
    with SavedState((own, args, kwargs)) as state:
        subject = Subject(fn, args, kwargs, state)
        report = collect(subject.name, subject.actions)
        report.remark = subject.remark
        report.eager_ops = eager_ops(subject.call)
        state.restore()
        if timed:
            measure(subject, report)
    return report
