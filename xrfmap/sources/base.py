"""What the engine asks of any input."""

from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import Field
from xrfmap.grid import Shape, Window
from xrfmap.readers.base import Route
from xrfmap.sources.geometry.placement import Placement


class Source(ABC):
    """A map that can be read one window at a time, from many threads at once.

    A source is pickled to the workers, so it holds absolute paths and a description, never
    pixels or open files.

    Attributes
    ----------
    field
        The whole map. Its dtype is that of one detector as `read` delivers it. Its attribute
        `normalized_by` lists the roles that the stored values are already corrected for.
    chunks
        The (y, x) extent of what the storage keeps together. Windows are whole multiples of it
        where memory allows. (1, nx) suits rows that lie one after another.
    identity
        JSON values that change whenever the data might: paths, sizes, modification times,
        datasets and the options that shape the map. A store is resumed only if they are equal.
    warnings
        What the user should know about this input.
    nan_is_gap
        Whether a pixel that is NaN throughout counts as not measured, as in a step's output.
    slow_axis
        The pixel axis that the input stores as the slower, and so most likely scanned as such.
    placement
        The stored arrays behind a source that reads files.
    """

    field: Field
    chunks: Shape
    identity: dict[str, Any]
    warnings: tuple[str, ...] = ()
    nan_is_gap: bool = False
    slow_axis: str = "y"
    placement: Placement | None = None

    @cached_property
    def route(self) -> Route:
        """Unless it is "host", `read` also fills an array on the GPU, on the current stream."""
        return "host"

    def best_route(self, window: Window | None = None) -> Route:
        """`route`, unless reads within `window` would fall back on the host, with few threads."""
        if self.route == "host" or self.placement is None:
            return self.route
        suits = self.placement.suits_gpu(window or Window.covering(self.field.map_shape))
        return self.route if suits else "host"

    def buffer_shape(self, window: Window) -> tuple[int, ...]:
        """The shape that `read` fills: the detectors (at least one), then the field's dims."""
        return (max(len(self.field.detectors), 1), *self.field.shape_of(window.shape))

    @abstractmethod
    def read(self, window: Window, out: np.ndarray) -> np.ndarray | None:
        """Fill `out`, a C-contiguous array of `buffer_shape(window)` and the field's dtype.

        Returns None if every pixel was measured, or else a boolean (y, x) array of those that
        were; the others may hold anything. Raises RunError, naming the file and the pixels,
        on data that cannot be read.
        """

    def stored_box(self, window: Window) -> tuple[slice, ...] | None:
        """Where `placement`'s only array holds the window's spectra, all measured and in order."""
        return None

    def borrow(self, window: Window, held: ExitStack) -> np.ndarray | None:
        """One detector's spectra, all measured, if they lie in memory as `read` would put them.

        They are (y, x, channel), read-only, and valid until `held` closes. That raises RunError
        if they were lost meanwhile.
        """
        if self.placement and (box := self.stored_box(window)):
            # Whatever is wrong, `read` reports.
            with suppress(OSError):
                return self.placement.arrays[0].borrow(box, held)
        return None

    def narrowed(self, channels: tuple[int, int]) -> "Source":
        """This source, free to leave the other channels of `out` as they are if that is faster."""
        return self

    def scaler(self, name: str) -> "Source":
        """An image source of one number a pixel, on this map's grid.

        `name` is `i0`, `live_time`, `dead_time_factor`, `position_y`, `position_x`, a scaler
        that the file names, or a dataset path. A value that each detector has for itself comes
        with this source's `detectors`. Raises InputError, listing what there is.

        Its field has those of these attributes that are known:

        role
            `i0`, `live_time`, `real_time` or `dead_time_factor`, by whatever name it was asked for.
        units
            As text.
        kind
            Of I0: "counted" over the pixel, so that it holds the dwell, or a "rate".
        gain
            Of I0's amplifier: I0 / gain is proportional to the flux at any setting.
        """
        raise InputError(f"this input has no per-pixel value named {name!r}")

    def scaler_roles(self) -> tuple[str, ...]:
        """The roles that the input names something for, even if `scaler` would refuse it."""
        return ()

    def beside(self) -> "dict[str, Source]":
        """Of the `data` of an earlier result: that step's other maps, such as `sigma`."""
        return {}
