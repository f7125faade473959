"""The few operations through which every result is written and read."""

import contextlib
import io
import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from xrfmap.atomic import BINARY, flush, write_atomically

_FLUSHES_AT_ONCE = 16
_SMALL_BYTES = 512
TURN_SECONDS = 5.0


class Storage(ABC):
    """The objects of one result, by keys such as `elements/data/c.0.0.0`.

    It is pickled to the workers and shared by their threads. `str` gives its location, and every
    failure is an OSError.
    """

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """Return an object's content, or None if there is no such object."""

    @abstractmethod
    def put(self, key: str, content: bytes, flush: bool = False) -> None:
        """Create or replace an object. A reader sees all of the old content or all of the new.

        With `flush`, the content is on the disk before it replaces anything.
        """

    @abstractmethod
    def put_if_unchanged(self, key: str, content: bytes, expected: bytes | None) -> bool:
        """Put an object only if `get` would return `expected`, and return whether it did."""

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[str]:
        """Yield the keys below `prefix`, at any depth. An empty folder's key ends with a slash."""

    @abstractmethod
    def names(self, prefix: str = "") -> set[str]:
        """Return the names of the objects and folders that lie directly below `prefix`."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object, or all objects below `key`. It is no error if there are none."""

    @abstractmethod
    def move(self, folder: str, target: str) -> None:
        """Replace all objects below `target` by those below `folder`, which may disappear."""

    def flush(self, keys: Collection[str]) -> None:  # noqa: B027 - in an object store, puts last
        """Wait until these objects, and all names in their folders, would outlast a power cut."""


@dataclass(frozen=True)
class Folder(Storage):
    """A result on a mounted file system, with one file for each object."""

    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def get(self, key: str) -> bytes | None:
        try:
            descriptor = os.open(f"{self.root}/{key}", os.O_RDONLY | BINARY)
            try:
                # Every piece checks the run's id, so a small object takes few system calls.
                if len(start := os.read(descriptor, _SMALL_BYTES)) < _SMALL_BYTES:
                    return start
                os.lseek(descriptor, 0, os.SEEK_SET)
                return io.FileIO(descriptor, closefd=False).readall()
            finally:
                os.close(descriptor)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def put(self, key: str, content: bytes, flush: bool = False) -> None:
        try:
            write_atomically(f"{self.root}/{key}", content, flush)
        except FileNotFoundError:
            # Not the root: a task that outlived its job must not bring a deleted result back.
            for folder in reversed(Path(key).parents[:-1]):
                (self.root / folder).mkdir(exist_ok=True)
            write_atomically(self.root / key, content, flush)

    def put_if_unchanged(self, key: str, content: bytes, expected: bytes | None) -> bool:
        path = self.root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        with _turn(path.with_name(f"{path.name}.lock")):
            if unchanged := self.get(key) == expected:
                self.put(key, content)
        return unchanged

    def list(self, prefix: str = "") -> Iterator[str]:
        start, is_empty = f"{prefix}/" if prefix else "", True
        absent = contextlib.suppress(FileNotFoundError, NotADirectoryError)
        with absent, os.scandir(self.root / prefix) as entries:
            for entry in entries:
                is_empty, key = False, start + entry.name
                yield from self.list(key) if entry.is_dir(follow_symlinks=False) else [key]
            if is_empty and prefix:
                yield start

    def names(self, prefix: str = "") -> set[str]:
        try:
            return {path.name for path in (self.root / prefix).iterdir()}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def delete(self, key: str) -> None:
        path = self.root / key
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif key:
            path.unlink(missing_ok=True)
        # A folder lasts only as long as it holds something, as in an object store.
        with contextlib.suppress(OSError):
            for folder in Path(key).parents[:-1]:
                (self.root / folder).rmdir()

    def move(self, folder: str, target: str) -> None:
        self.delete(target)
        (self.root / folder).rename(self.root / target)

    def flush(self, keys: Collection[str]) -> None:
        paths = {self.root / part for key in keys for part in (Path(key), *Path(key).parents)}
        # Flushes that wait together share the file system's commits.
        with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
            for _ in pool.map(flush, filter(Path.exists, paths | {self.root.parent})):
                pass


@contextlib.contextmanager
def _turn(mark: Path) -> Iterator[None]:
    """Keep others out for a moment by creating a file. One that stays was left by a kill.

    Many mounts have no `flock`, and filelock's soft lock stays if its owner was on another machine.
    """
    deadline = time.monotonic() + TURN_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileExistsError):
            mark.touch(exist_ok=False)
            break
        time.sleep(0.01)
    try:
        yield
    finally:
        mark.unlink(missing_ok=True)


def storage_at(location: str | os.PathLike) -> Storage:
    """Return the storage of the result at `location`, which need not exist yet."""
    return Folder(Path(location))
