"""An array that its library can only decode from start to end."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from xrfmap.boxes import Box
from xrfmap.errors import InputError
from xrfmap.readers import limits
from xrfmap.readers.base import Array, PerProcess


class WholeArray(Array):
    """One chunk, which `decode` returns. That function must pickle, and raises InputError."""

    def __init__(
        self, path: Path, shape: tuple[int, ...], dtype: np.dtype, decode: Callable[[], np.ndarray]
    ) -> None:
        self.files, self.shape, self.dtype, self.chunks = (path,), shape, dtype, shape
        self._decode = decode
        self._kept: PerProcess[np.ndarray] = PerProcess()

    def check(self) -> None:
        what = "bytes of spectra, which can only be decoded whole"
        limits.refuse_beyond(limits.MAX_WHOLE_MAP_BYTES, self.chunk_bytes, what, self.label)

    @property
    def decodes_whole_chunks(self) -> bool:
        # It has to fit in memory to be decoded, so it stays there and needs no other cache.
        return False

    def read(self, box: Box, out: np.ndarray) -> None:
        out[...] = self._kept.get(self._decoded)[box]

    def _decoded(self) -> np.ndarray:
        try:
            values = self._decode()
        except InputError as error:
            raise OSError(str(error)) from None
        if values.shape != self.shape:
            raise OSError(f"its shape has changed from {self.shape} to {values.shape}")
        return values
