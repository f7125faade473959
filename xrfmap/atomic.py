"""Write a file so that it appears whole or not at all."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` unless the body raises.

    The temporary path is beside `path`, or in `folder`, which must be on the same file system.
    """
    partial = (folder or path.parent) / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        yield partial
        partial.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def flush(path: Path) -> None:
    """Wait until a file's content, or the names in a folder, are on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network file systems cannot flush a folder, and a drop box cannot be opened.
        if not (error.errno in (errno.EINVAL, errno.EACCES) and path.is_dir()):
            raise


def write_atomically(path: Path, content: bytes, flush: bool = False) -> None:
    """Replace the file at `path`. With `flush`, its content reaches the disk before its name."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(content)
        if flush:
            file.flush()
            os.fsync(file.fileno())
