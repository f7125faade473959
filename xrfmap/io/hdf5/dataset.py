"""An HDF5 dataset, read around h5py's lock wherever its storage is fully understood."""

import contextlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from xrfmap.errors import InputError
from xrfmap.grid import ceil_div
from xrfmap.io.hdf5.chunks import ChunkIndex, StoredChunks
from xrfmap.io.hdf5.files import open_file
from xrfmap.io.hdf5.filters import direct_filters, filter_names
from xrfmap.io.hdf5.virtual import files_behind
from xrfmap.io.readers.base import (
    Array,
    Box,
    DamagedChunks,
    PerProcess,
    delivered,
    overlap,
    read_each_chunk,
    within,
)
from xrfmap.io.readers.raw import RawArray, read_exactly

_LARGE_PLAIN_CHUNK_BYTES = 2**17


@dataclass(frozen=True)
class Chunked:
    """All that reading a dataset's chunks takes without HDF5."""

    path: Path
    index: ChunkIndex
    filters: tuple[int, ...]
    stored: np.dtype
    fill: np.generic


class Hdf5Array(Array):
    """The dataset at the path `name` from the root of `path`, through any links.

    With `direct` off, h5py does all the reading, which spares small arrays the decoder's start.
    """

    def __init__(self, path: Path, name: str, dataset: h5py.Dataset, direct: bool = True) -> None:
        self.name = name
        self.files = (path,)
        self.shape = dataset.shape or ()
        self.dtype = delivered(dataset.dtype)
        self.chunks = dataset.chunks
        self.compression = filter_names(dataset)
        self._direct = direct
        self._storage: PerProcess[RawArray | Chunked | None] = PerProcess()

    def check(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                dataset = stack.enter_context(self._opened())
                self.files = tuple(dict.fromkeys([self.files[0], *files_behind(dataset)]))
                self.warnings = self._unwritten(dataset)
            except (OSError, RuntimeError) as error:
                raise InputError(f"cannot read {self.label}: {error}") from None

    def _unwritten(self, dataset: h5py.Dataset) -> tuple[str, ...]:
        if dataset.is_virtual or dataset.external:
            return ()
        if self.chunks is None:
            part = "" if dataset.id.get_storage_size() else "the values"
        else:
            total = math.prod(map(ceil_div, self.shape, self.chunks))
            missing = total - dataset.id.get_num_chunks()
            part = f"{missing:,} of the {total:,} chunks" if missing > 0 else ""
        if not part:
            return ()
        return (
            f"{part} of {self.label} were never written and read as {dataset.fillvalue}; "
            "if the scan was stopped, leave them out with `region` or `mask`",
        )

    def storage(self) -> RawArray | Chunked | None:
        """How to reach the values without HDF5, or None. Looked up once in each process."""
        return self._storage.get(self._inspect)

    def read(self, box: Box, out: np.ndarray) -> None:
        storage = self.storage()
        if storage is None:
            self._read_with_h5py(box, out)
        elif isinstance(storage, RawArray):
            storage.read(box, out)
        else:
            self._read_chunks(storage, box, out)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[h5py.Dataset]:
        with open_file(self.files[0]) as file:
            dataset = file.get(self.name)
            if not isinstance(dataset, h5py.Dataset):
                raise OSError("the dataset, or the file that it links to, is gone")
            try:
                # A scan that is still running may have grown, which does no harm.
                if (
                    delivered(dataset.dtype) != self.dtype
                    or dataset.ndim != len(self.shape)
                    or any(np.less(dataset.shape, self.shape))
                ):
                    raise OSError("the dataset has changed since the job began")
                yield dataset
            finally:
                # Closing the file does not close what was reached through an external link.
                dataset.id.close()

    def _inspect(self) -> RawArray | Chunked | None:
        with self._opened() as dataset:
            self._files_seen = files_behind(dataset)
            path, stored = self._files_seen[0], dataset.dtype
            plain_numbers = (
                stored.kind in "iuf"
                and stored.itemsize in (1, 2, 4, 8)
                and dataset.id.get_type() == h5py.h5t.py_create(stored)
            )
            if not self._direct or not plain_numbers or dataset.is_virtual or dataset.external:
                return None
            if dataset.chunks is None:
                offset = dataset.id.get_offset()
                if offset is None or dataset.id.get_storage_size() != dataset.nbytes:
                    return None
                return RawArray(path, offset, dataset.shape, stored)
            if (filters := direct_filters(dataset)) is None:
                return None
            try:
                index = ChunkIndex(dataset)
            except (RuntimeError, OverflowError, ValueError):
                return None
            with io.FileIO(path) as file:
                trusted = index.agrees_with(dataset, file)
            return Chunked(path, index, filters, stored, dataset.fillvalue) if trusted else None

    def _read_with_h5py(self, box: Box, out: np.ndarray) -> None:
        # HDF5 would fill in for a source of a virtual dataset that has gone since.
        for path in self._files_seen[1:]:
            if not path.is_file():
                raise OSError(f"its data is in the file {path}, which is missing")
        with self._opened() as dataset:
            try:
                if out.flags.c_contiguous and out.dtype == dataset.dtype:
                    dataset.read_direct(out, box)
                else:
                    out[...] = dataset[box]
            except OSError:
                if self.chunks is None:
                    raise
                read_each_chunk(box, out, self.chunks, dataset.__getitem__, (OSError,))

    def _read_chunks(self, storage: Chunked, box: Box, out: np.ndarray) -> None:
        stored = storage.index.locate(box)
        if not stored.complete:
            out.view(storage.stored)[...] = storage.fill
        if not len(stored.offsets):
            outcomes = np.zeros(0, np.int64)
        elif _read_in_place(storage, stored, box, out):
            outcomes = np.zeros(0, np.int64)
        else:
            from xrfmap.io.hdf5.decode import decode

            with io.FileIO(storage.path) as file:
                packed, starts = stored.fetch(file)
            outcomes = decode(
                stored, packed, starts, storage.index.chunks, storage.filters, box, out
            )
        if not storage.stored.isnative:
            out.byteswap(inplace=True)
        if outcomes.any():
            self._retry(storage, stored, outcomes, box, out)

    def _retry(
        self,
        storage: Chunked,
        stored: StoredChunks,
        outcomes: np.ndarray,
        box: Box,
        out: np.ndarray,
    ) -> None:
        """Let HDF5 have the last word on chunks that did not decode: it knows old variants."""
        from xrfmap.io.hdf5.decode import WRONG_SIZE

        damaged = []
        for number in np.flatnonzero(outcomes):
            piece = overlap(_box_at(stored.origins[number], storage.index.chunks), box)
            assert piece is not None
            try:
                # HDF5 would pass off whatever follows a short chunk in memory as values.
                if outcomes[number] == WRONG_SIZE:
                    raise DamagedChunks([piece], "")
                self._read_with_h5py(piece, out[within(piece, box)])
            except DamagedChunks:
                damaged.append(piece)
        if damaged:
            raise DamagedChunks(damaged, f"a {self.compression or 'stored'} chunk is corrupt")


def _box_at(origin: np.ndarray, chunks: tuple[int, ...]) -> Box:
    return tuple(slice(at, at + size) for at, size in zip(origin.tolist(), chunks, strict=True))


def _read_in_place(storage: Chunked, stored: StoredChunks, box: Box, out: np.ndarray) -> bool:
    """Read unfiltered chunks straight into `out`, if each is one run of it."""
    chunks = storage.index.chunks
    size = math.prod(chunks) * out.itemsize
    if storage.filters or size < _LARGE_PLAIN_CHUNK_BYTES or (stored.sizes != size).any():
        return False
    corners = stored.origins - [part.start for part in box]
    if (corners < 0).any() or (corners + chunks > out.shape).any():
        return False
    homes = [out[_box_at(corner, chunks)] for corner in corners]
    if not homes[0].flags.c_contiguous:
        return False
    with io.FileIO(storage.path) as file:
        for offset, home in zip(stored.offsets.tolist(), homes, strict=True):
            read_exactly(file, offset, home.reshape(-1).view(np.uint8).data)
    return True
