"""Bytes on disk by key. Entries are written atomically and checked when read, so any failure is only a miss."""

import errno
import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from fusewright.errors import FusewrightWarning

MAX_BYTES = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    platform = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fusewright")
    chosen = os.environ.get("FUSEWRIGHT_CACHE_DIR") or platform
    return Path(chosen).expanduser() / f"entries-{os.getuid()}"


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()


def read(name: str) -> bytes | None:
    try:
        path = _private(folder()) / name
        data = path.read_bytes()
    except OSError:
        return None
    if data[:_DIGEST_BYTES] != _digest(name, data[_DIGEST_BYTES:]):
        return None
    with suppress(OSError):
        path.touch()  # eviction goes by the time of last use
    return data[_DIGEST_BYTES:]


def write(entries: dict[str, bytes]) -> None:
    place = folder()
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, payload in entries.items():
            with tempfile.NamedTemporaryFile(dir=_private(place), delete=False) as file:
                file.write(_digest(name, payload) + payload)
            os.replace(file.name, place / name)
    except OSError as error:
        message = (
            f"Compiled kernels are not kept: {place}: {error.strerror}. Set FUSEWRIGHT_CACHE_DIR to another folder."
        )
        warnings.warn(message, FusewrightWarning, stacklevel=1)
    with suppress(OSError):  # another process may be evicting too
        _evict()


def files() -> list[tuple[os.stat_result, Path]]:
    """The most recently used first. Among them are any that a killed process left half written."""
    found = []
    for path in _private(folder()).iterdir() if folder().exists() else ():
        with suppress(FileNotFoundError):  # another process may be evicting
            found.append((path.lstat(), path))
    return sorted(found, key=lambda file: -file[0].st_mtime)


def require_writable() -> None:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=_private(folder())).close()


def _digest(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _private(place: Path) -> Path:
    """Entries are code that we run, so nobody else may be able to write them."""
    status = place.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(errno.EACCES, "other users can write to it", str(place))
    return place


def _evict() -> None:
    total = 0
    for status, path in files():
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink()
