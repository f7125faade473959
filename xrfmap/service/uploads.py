"""A job's request and arrays, kept in the state directory until it is done."""

import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xrfmap.atomic import write_atomically
from xrfmap.errors import InputError
from xrfmap.version import __version__

_PIECE_BYTES = 8 * 2**20
_JOB_ID = re.compile(r"[0-9a-f]{12}")


def pieces(array: Any) -> Iterator[tuple[list[int], np.ndarray]]:
    """Cut a numpy or dask array into (corner, values) to upload. Each chunk is computed once."""
    chunks = getattr(array, "chunks", None) or [(size,) for size in array.shape]
    edges = (itertools.pairwise(itertools.accumulate(sizes, initial=0)) for sizes in chunks)
    for spans in itertools.product(*edges):
        chunk = np.asarray(array[tuple(slice(*span) for span in spans)])
        yield from _cut(chunk, [int(start) for start, _ in spans])


def _cut(box: np.ndarray, corner: list[int]) -> Iterator[tuple[list[int], np.ndarray]]:
    if box.nbytes <= _PIECE_BYTES or box.size == 1:
        yield corner, box
        return
    axis = next(axis for axis, size in enumerate(box.shape) if size > 1)
    step = max(_PIECE_BYTES * box.shape[axis] // box.nbytes, 1)
    for start in range(0, box.shape[axis], step):
        moved = [place + start * (index == axis) for index, place in enumerate(corner)]
        yield from _cut(box[(slice(None),) * axis + (slice(start, start + step),)], moved)


class JobFolder:
    """The folder with one job's request and arrays."""

    def __init__(self, uploads: Path, job: str) -> None:
        if not _JOB_ID.fullmatch(job):
            raise InputError(f"{job!r} is not a job's id")
        self.path = uploads / job

    def create_array(self, number: int, dtype: str, shape: Sequence[int]) -> None:
        """Make the .npy file of an array at its full size, for `write_piece` to fill."""
        self.path.mkdir(exist_ok=True)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > (free := shutil.disk_usage(self.path).free):
            raise InputError(
                f"the array takes {size / 1e9:,.2f} GB, and the service's state directory has "
                f"{free / 1e9:,.2f} GB free; write it to a file that the cluster can read"
            )
        header = {"descr": dtype, "fortran_order": False, "shape": tuple(shape)}
        with self._array_path(number).open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.truncate(file.tell() + size)
            # A mapped write to a hole on a full disk would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), file.tell(), size)

    def write_piece(
        self, number: int, corner: Sequence[int], shape: Sequence[int], content: bytes
    ) -> None:
        array = np.load(self._array_path(number), mmap_mode="r+", allow_pickle=False)
        box = tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))
        array[box] = np.frombuffer(content, array.dtype).reshape(shape)
        array.flush()
        self.path.touch()

    def array(self, number: int) -> np.ndarray:
        try:
            return np.asarray(np.load(self._array_path(number), mmap_mode="r", allow_pickle=False))
        except (FileNotFoundError, ValueError, EOFError):
            raise InputError(
                "the job's uploaded array is no longer kept; submit it again"
            ) from None

    def _array_path(self, number: int) -> Path:
        return self.path / f"{number:d}.npy"

    def save_request(self, request: dict[str, Any]) -> None:
        self.path.mkdir(exist_ok=True)
        content = json.dumps(request | {"version": __version__})
        write_atomically(self.path / "request.json", content.encode(), flush=True)

    def request(self) -> dict[str, Any]:
        """Read the request. It names private classes, so another release's request is refused."""
        try:
            request = json.loads((self.path / "request.json").read_bytes())
            version = request["version"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(
                f"the job's request in {self.path} is lost or damaged; submit it again, and the "
                "finished blocks will be kept"
            ) from None
        if version != __version__:
            raise InputError(
                f"the job was submitted to xrfmap {version}, and the service now runs "
                f"{__version__}; submit it again"
            )
        return request

    def drop_arrays(self) -> None:
        for path in self.path.glob("*.npy"):
            path.unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
