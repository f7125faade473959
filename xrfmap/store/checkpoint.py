"""The bookkeeping of an unfinished store: who is writing it, and which blocks are done."""

import json
import math
import os
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xrfmap.errors import RunError
from xrfmap.grid import Shape

FOLDER = "_progress"
_THIS_PROCESS = uuid.uuid4().hex
_BINARY = getattr(os, "O_BINARY", 0)


def partial_path(path: Path | str) -> str:
    """Where this thread writes a file until it is whole."""
    # Paths are text here, since pathlib would take a tenth of a block's time under the GIL.
    return f"{path}-{_THIS_PROCESS}-{os.getpid()}-{threading.get_ident()}.partial"


def write_atomically(path: Path | str, content: bytes) -> None:
    # Each system call gives up the GIL and queues for it again, so there are as few as can be.
    partial, left = partial_path(path), memoryview(content)
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _BINARY, 0o666)
    try:
        while left:
            left = left[os.write(descriptor, left) :]
    finally:
        os.close(descriptor)
    os.replace(partial, path)  # noqa: PTH105


def _read_run_id(path: str) -> str | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        return os.read(descriptor, 64).decode()
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Checkpoint:
    """One run's view of the bookkeeping. It is pickled to the workers.

    Zarr leaves no trace of which chunks are final, so each block writes a marker, last. The
    marker holds the block's partial results.
    """

    folder: Path
    run_id: str

    @classmethod
    def begin(cls, store: Path) -> "Checkpoint":
        """Start a run. Tasks left over from an earlier one can no longer write."""
        checkpoint = cls(store / FOLDER, uuid.uuid4().hex)
        write_atomically(checkpoint.folder / "run", checkpoint.run_id.encode())
        return checkpoint

    def end(self) -> None:
        (self.folder / "run").unlink(missing_ok=True)

    def check_current(self) -> None:
        if _read_run_id(f"{self.folder}/run") != self.run_id:
            raise RunError(
                f"{self.folder.parent} is not open for this run: it was stopped, moved or taken "
                "over, or this worker does not see it at the same path"
            )

    def block_shapes(self) -> list[Shape] | None:
        """The block of each pass; None until the store is fully laid out."""
        try:
            return [(ny, nx) for ny, nx in json.loads((self.folder / "blocks.json").read_bytes())]
        except FileNotFoundError:
            return None

    def make_folders(self, passes: int) -> None:
        for number in range(passes):
            (self.folder / str(number)).mkdir(exist_ok=True)

    def record_block_shapes(self, shapes: list[Shape]) -> None:
        write_atomically(self.folder / "blocks.json", json.dumps(shapes).encode())

    def done(self, pass_number: int) -> set[int]:
        markers = (self.folder / str(pass_number)).iterdir()
        return {int(marker.name) for marker in markers if marker.name.isdigit()}

    def mark(self, pass_number: int, block: int, partials: dict[str, dict]) -> None:
        """A line of JSON describes the arrays, and their bytes follow it."""
        described = {
            step: {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
            for step, arrays in partials.items()
        }
        values = (array.tobytes() for arrays in partials.values() for array in arrays.values())
        content = b"".join([json.dumps(described).encode(), b"\n", *values])
        write_atomically(f"{self.folder}/{pass_number}/{block}", content)

    def partials(self, pass_number: int, block: int) -> dict[str, dict]:
        marker = self.folder / str(pass_number) / str(block)
        try:
            with marker.open("rb") as file:
                return {
                    step: {
                        name: np.fromfile(file, dtype, math.prod(shape)).reshape(shape)
                        for name, (dtype, shape) in arrays.items()
                    }
                    for step, arrays in json.loads(file.readline()).items()
                }
        except ValueError:
            raise RunError(
                f"{marker} is damaged, as after a power cut; run again with --overwrite"
            ) from None
