"""Keeps a rehearsal from printing, logging and warning what the real run has. Other threads are still heard."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fusewright.errors import Unsupported

# The replacements are global, so only one thread at a time can make them.
_lock = threading.RLock()
MAX_WAIT_SECONDS = 10


class _Stream:
    def __init__(self, stream: Any, thread: int) -> None:
        self._stream, self._thread = stream, thread

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def hushed() -> Iterator[None]:
    thread = threading.get_ident()

    def unless_here(function: Any) -> Any:
        return lambda *args, **kwargs: None if threading.get_ident() == thread else function(*args, **kwargs)

    if not _lock.acquire(timeout=MAX_WAIT_SECONDS):  # the other may be waiting for a lock that this thread holds
        raise Unsupported("another thread is being traced")
    with ExitStack() as stack:
        stack.callback(_lock.release)
        for owner, name, replacement in (
            (sys, "stdout", _Stream(sys.stdout, thread)),
            (sys, "stderr", _Stream(sys.stderr, thread)),
            (logging.Logger, "handle", unless_here(logging.Logger.handle)),
            (warnings, "_showwarnmsg", unless_here(vars(warnings)["_showwarnmsg"])),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield
