"""The zip around a saved program. Members are read into memory by name, so no name is ever used as a path."""

import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fusewright.aot.migration import from_format_1
from fusewright.errors import FusewrightError

FORMAT = 2
MANIFEST, PROGRAM = "manifest.json", "program.json"


@contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A folder whose files take their places beside `path` once the block has succeeded."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name the file to write, such as {path / 'model.fw'}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fusewright-", dir=path.parent) as folder:
        yield Path(folder)
        for file in list(Path(folder).iterdir()):
            file.replace(path.parent / file.name)


def write(path: Path, members: Iterable[tuple[str, bytes]]) -> None:
    digests = {}
    with zipfile.ZipFile(path, "w") as file:
        for name, data in members:
            digests[name] = hashlib.sha256(data).hexdigest()
            file.writestr(zipfile.ZipInfo(name), data)
        file.writestr(zipfile.ZipInfo(MANIFEST), json.dumps({"format": FORMAT, "sha256": digests}, indent=1))


class Archive:
    """`format` is the one that the file was written in. `program` always has today's."""

    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self.path, self.file = path, file
        length = path.stat().st_size
        for member in file.infolist():
            if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
                raise self.damaged(f"{member.filename!r} is compressed or encrypted")
            if member.file_size != member.compress_size or not 0 <= member.header_offset <= length - member.file_size:
                raise self.damaged(f"{member.filename!r} declares {member.file_size} bytes, which the file lacks")
        if sum(member.file_size for member in file.infolist()) > length:
            raise self.damaged("its members declare more bytes than the file has")
        if MANIFEST not in file.namelist():
            advice = "A .pt2 file must first be compiled with `fusewright export`."
            raise FusewrightError(f"{path} is not a .fw file: it has no {MANIFEST}. {advice}")
        manifest = json.loads(self._read(MANIFEST))
        self.format = manifest["format"]
        if self.format not in range(1, FORMAT + 1):
            raise FusewrightError(
                f"{path} has format {self.format}, and this version of Fusewright reads formats 1 to {FORMAT}. "
                "Install a newer one, or export the model again."
            )
        self.digests: dict[str, str] = manifest["sha256"]
        if odd := sorted({*file.namelist()} ^ {*self.digests, MANIFEST}):
            raise self.damaged(f"{odd[0]!r} has been {'removed' if odd[0] in self.digests else 'added'}")
        self.program: dict[str, Any] = json.loads(self.read(PROGRAM))
        if self.format == 1:
            from_format_1(self.program)

    def damaged(self, cause: str) -> FusewrightError:
        return FusewrightError(f"{self.path} is damaged or has been altered: {cause}.")

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Within the block, a FusewrightError is worded as a reason why this machine cannot run the file."""
        try:
            yield
        except FusewrightError as reason:
            raise FusewrightError(f"{self.path} cannot be loaded here: {reason}.") from reason

    def _read(self, name: str) -> bytes:
        try:
            return self.file.read(name)
        except (zipfile.BadZipFile, EOFError, NotImplementedError) as error:
            raise self.damaged(f"{name!r} cannot be read ({error})") from error

    def read(self, name: str) -> bytes:
        data = self._read(name)
        if hashlib.sha256(data).hexdigest() != self.digests[name]:
            raise self.damaged(f"the SHA-256 of {name!r} is not the one in {MANIFEST}")
        return data


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Archive]:
    """Within the block, an error of the kind that wrongly formed data causes is reported as the file's fault."""
    path = Path(path).expanduser()
    try:
        file = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise FusewrightError(f"{path} is truncated, or is not a .fw file ({error}).") from error
    try:
        with file:
            yield Archive(path, file)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise FusewrightError(f"{path} does not follow the .fw format ({error!r}).") from error
