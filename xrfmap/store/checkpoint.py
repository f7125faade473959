"""What an unfinished store keeps so that its job can be resumed: which blocks are done."""

import io
import json
import math
import uuid
from dataclasses import dataclass

import numpy as np

from xrfmap.errors import RunError
from xrfmap.grid import Shape
from xrfmap.store.storage import Storage, names_in

FOLDER = "_progress"
RUN, BLOCKS = f"{FOLDER}/run", f"{FOLDER}/blocks.json"


@dataclass(frozen=True)
class Checkpoint:
    """The checkpoint as one run of a job sees it. It is pickled to the workers.

    Zarr does not record which chunks are final, so each block writes a marker after its chunks.
    The marker holds the block's partial results.
    """

    storage: Storage
    run_id: str

    @classmethod
    def begin(cls, storage: Storage) -> "Checkpoint":
        """Start a run. Tasks left over from an earlier one can no longer write."""
        checkpoint = cls(storage, uuid.uuid4().hex)
        storage.put(RUN, checkpoint.run_id.encode())
        return checkpoint

    def end(self) -> None:
        """End this run, so that its tasks stop before they next write."""
        if self.is_current():
            self.storage.delete(RUN)

    def is_current(self) -> bool:
        return self.storage.get(RUN) == self.run_id.encode()

    def check_current(self) -> None:
        if not self.is_current():
            raise RunError(
                f"{self.storage} is not open for this run: it was stopped, moved or taken "
                "over, or this worker does not see it at the same path"
            )

    def block_shapes(self) -> list[Shape] | None:
        """Return the block shape of each pass, or None until all arrays have been created."""
        content = self.storage.get(BLOCKS)
        return None if content is None else [(ny, nx) for ny, nx in json.loads(content)]

    def record_block_shapes(self, shapes: list[Shape]) -> None:
        self.storage.put(BLOCKS, json.dumps(shapes).encode())

    def done(self, pass_number: int) -> set[int]:
        """Return the numbers of the blocks of a pass that have a marker."""
        markers = names_in(self.storage, f"{FOLDER}/{pass_number}")
        return {int(name) for name in markers if name.isdigit()}

    def mark(self, pass_number: int, block: int, partials: dict[str, dict]) -> None:
        """Write a block's marker: a line of JSON that describes the arrays, then their bytes."""
        described = {
            step: {name: (array.dtype.str, array.shape) for name, array in arrays.items()}
            for step, arrays in partials.items()
        }
        values = (array.tobytes() for arrays in partials.values() for array in arrays.values())
        content = b"".join([json.dumps(described).encode(), b"\n", *values])
        self.storage.put(f"{FOLDER}/{pass_number}/{block}", content)

    def partials(self, pass_number: int, block: int) -> dict[str, dict]:
        """Read a block's partial results from its marker."""
        key = f"{FOLDER}/{pass_number}/{block}"
        marker = io.BytesIO(self.storage.get(key) or b"")

        def array(dtype: str, shape: list[int]) -> np.ndarray:
            content = bytearray(marker.read(math.prod(shape) * np.dtype(dtype).itemsize))
            return np.frombuffer(content, dtype).reshape(shape)

        try:
            return {
                step: {name: array(*described) for name, described in arrays.items()}
                for step, arrays in json.loads(marker.readline()).items()
            }
        except ValueError:
            raise RunError(
                f"{self.storage}/{key} is damaged, as after a power cut; run again with --overwrite"
            ) from None
