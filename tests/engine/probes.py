"""An op through which tests watch and disturb the engine."""

import json
import time
import uuid
from pathlib import Path

import numpy as np

from xrfmap.ops.base import Op, Stage
from xrfmap.store.record import write_record
from xrfmap.store.storage import storage_at


class Probe(Op):
    """Gives total counts, and logs each call as a file in `folder`.

    From `from_row` on, it fails while `folder/fail` exists, and hangs while `folder/hang` does.
    """

    op = "probe"
    folder: str
    from_row: int = 0
    most_pixels: int = 10**9

    def bind(self, upstream):
        return _Probing(self, upstream.field)


class _Probing(Stage):
    def __init__(self, op, field):
        self.op = op
        self.outputs = {"data": field.image(np.float64)}

    def compute(self, piece):
        folder, core = Path(self.op.folder), piece.core
        if core.pixels > self.op.most_pixels:
            if piece.device.name == "gpu":
                piece.device.xp.empty(2**42, np.uint8)
            raise MemoryError("no room")
        if core.y0 >= self.op.from_row:
            if (folder / "fail").exists():
                raise ZeroDivisionError("as asked")
            while (folder / "hang").exists():
                (folder / "hanging").touch()
                time.sleep(0.02)
        (folder / f"{core.y0}_{core.x0}_{uuid.uuid4().hex}.call").touch()
        counts = piece.data.sum(axis=2, dtype=np.float64)
        # On the CPU, a view that cannot be written.
        return {"data": piece.device.xp.broadcast_to(counts, counts.shape)}


def calls(folder):
    """The corners of the pieces that were computed since this was last asked."""
    logged = list(Path(folder).glob("*.call"))
    for path in logged:
        path.unlink()
    return sorted(tuple(map(int, path.name.split("_")[:2])) for path in logged)


def contents(store):
    files = (path for path in Path(store).rglob("*") if path.is_file())
    return {str(path.relative_to(store)): path.read_bytes() for path in files}


def edit_record(store, edit):
    """Call `edit` on a store's record, and write it back as an intact one."""
    root = json.loads((store / "zarr.json").read_text())
    edit(record := root["attributes"]["xrfmap"])
    write_record(storage_at(store), record, consolidated_metadata=root["consolidated_metadata"])
