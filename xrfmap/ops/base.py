"""What a step is: an Op that the user writes, bound to its input as a Stage that workers run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Protocol

import numpy as np

from xrfmap.fields import Field
from xrfmap.grid import Shape, Window
from xrfmap.kernels.device import Array, Device
from xrfmap.settings import Settings

Arrays = dict[str, np.ndarray]
# A scaler that a `sampled` stage can ask for: the row of the whole scan that a pixel comes from.
ROW = "/row"


@dataclass(frozen=True)
class Piece:
    """Part of a step's input, on the device. Steps share these arrays and must not write them.

    Attributes
    ----------
    data
        The pixels of `window`, C-contiguous, with the input's dims, detectors summed.
    valid
        Boolean (y, x) over `window`, or None if all are valid. A pixel is invalid if it is
        masked, was not measured, or is a spectrum with a value that is not finite; `data`
        may hold anything there. A NaN in an image or a stack is left for the stage to handle.
    window
        `core` and the stage's halo, clipped at the map's edges.
    core
        The pixels to compute. For a stage with `reads`, they count in its output's grid.
    detectors
        (detector, y, x, channel), if the stage sets `per_detector`.
    beside
        Over `window`, the arrays that the stage named in `beside`.
    scalers
        Over `window`, those named in `scalers`: float64 (detector, y, x), NaN where missing.
        The first axis has length 1 unless each detector has its own value.
    """

    device: Device
    data: Array
    valid: Array | None
    window: Window
    core: Window
    detectors: Array | None = None
    beside: Mapping[str, Array] = field(default_factory=dict)
    scalers: Mapping[str, Array] = field(default_factory=dict)


@dataclass(frozen=True)
class Summary:
    """What a stage knows once every block is done."""

    arrays: Arrays = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sample:
    """Valid spectra of a cube, as (detector, pixel, channel), from the pixels at `y` and `x`."""

    y: np.ndarray
    x: np.ndarray
    spectra: np.ndarray

    def where(self, keep: np.ndarray) -> "Sample":
        return self if keep.all() else Sample(self.y[keep], self.x[keep], self.spectra[:, keep])


class Sampler(Protocol):
    """Samples of a whole cube, whatever the job's region and masks. Unreadable pixels are skipped.

    They depend on the map alone: not on its storage, the blocks or the device.

    Attributes
    ----------
    origin
        The corner of the job's region in `field`.
    slow_axis
        The axis along which the scan advanced slowest. A *row* is the pixels at one place on it.
    scaler_roles
        Which of `i0`, `live_time`, `real_time` and `dead_time_factor` the file names.
    """

    field: Field
    origin: Shape
    slow_axis: str
    scaler_roles: tuple[str, ...]

    def sample(self) -> Sample:
        """About a thousand spectra from all over the map, or all of a small one."""

    def rows(self, rows: Sequence[int]) -> Iterator[Sample]:
        """Some spectra of each of these rows."""

    def scaler(self, name: str) -> Field:
        """Describe a per-pixel value, or raise InputError."""

    def scaler_at(self, name: str, sample: Sample) -> np.ndarray:
        """(detector, pixel): that value at the sample's pixels, as `Piece.scalers` holds it."""

    def scaler_rows(self, name: str) -> np.ndarray:
        """(detector, y, x): that value in all rows of the map, or in some of a large one."""


class Upstream(Protocol):
    """A step's input as it is known before anything has run."""

    @property
    def field(self) -> Field:
        """The input's `data`, cropped to the region. Its dtype is that of `Piece.data`."""

    @property
    def beside(self) -> Mapping[str, Field]:
        """The other arrays of the step that is the input, such as `sigma`."""

    @property
    def scan(self) -> Sampler | None:
        """The scan that the input's spectra come from; None if a function has changed them.

        Its spectra have the input's channels.
        """

    @property
    def is_scan(self) -> bool:
        """Whether the input is the scan itself, and no step's output."""

    def scaler(self, name: str) -> Field:
        """Describe a per-pixel value of the scan, or raise InputError if there is none."""

    def scaler_values(self, name: str) -> np.ndarray:
        """Read that value for the whole map, as `Piece.scalers` would hold it."""

    def typical(self, name: str) -> float:
        """The median of that value over the whole scan, or NaN."""

    def result(self, store: Path, step: str) -> Any:
        """A step of another, finished job, as a lazy xarray.Dataset."""


class Survey(Protocol):
    """What can be learnt of a step's input just before its pass starts."""

    def statistic(self, name: str) -> Arrays:
        """The arrays of the op that the stage listed under this name in `statistics`."""

    @property
    def sampler(self) -> Sampler:
        """Of the step's input, for a stage that is `sampled`."""

    @property
    def scan(self) -> Sampler | None:
        """As `Upstream.scan`, for such a stage."""


class Stage(ABC):
    """An op bound to its input. It is pickled to the workers and shared by their threads.

    Attributes
    ----------
    outputs
        The arrays of the step's group; `data` is the one that later steps read.
    halo
        Pixels needed around the core, in y and x.
    shrink
        Input pixels per output pixel. Cores start at multiples of it.
    bytes_per_pixel
        Scratch memory of `compute` for each input pixel, besides the block and the outputs.
    channels
        The range of a cube's channels that `compute` looks at; None is all. A block keeps its
        full depth, but its other channels may hold anything.
    per_detector, beside, scalers
        What `Piece` must carry in addition to `data`.
    on_host
        Whether it runs on the CPU in every job, as it takes less time than the trip to a GPU.
        Threads then share their read buffers, so its results must not be views of the block.
    sampled
        Whether `prepare` takes samples. The `scalers` of such a stage have been through
        the same steps as its spectra.
    statistics
        Ops with whole-map outputs that run on the same input, in an earlier pass.
    resolved
        JSON values for what the op's keys leave unsaid, above all the contents (or a digest) of
        files and arrays. They are recorded, and a store is resumed only if they are equal.
    warnings
        What the user should know before the job runs.
    """

    outputs: Mapping[str, Field]
    halo: Shape = (0, 0)
    shrink: Shape = (1, 1)
    bytes_per_pixel: int = 0
    channels: tuple[int, int] | None = None
    per_detector: bool = False
    beside: tuple[str, ...] = ()
    scalers: tuple[str, ...] = ()
    on_host: bool = False
    sampled: bool = False
    statistics: Mapping[str, "Op"] = MappingProxyType({})
    resolved: Mapping[str, Any] = MappingProxyType({})
    warnings: tuple[str, ...] = ()

    def prepare(self, survey: Survey) -> "Stage":
        """The stage to run, for one that depends on the whole map. `self` stays as it is."""
        return self

    @abstractmethod
    def compute(self, piece: Piece) -> dict[str, Array]:
        """Each map in `outputs` over the block's core, with NaN at invalid pixels.

        Any other key is a partial result: a small numeric array that goes to `merge`.
        """

    def conclude(self, results: Arrays, core: Window) -> Arrays:
        """Finish the results of `compute` on the host, where the last of the work is quicker.

        `compute` should leave its results on the device, so that a GPU is handed the kernels of
        all steps at once.
        """
        return results

    def merge(self, first: Arrays, second: Arrays) -> Arrays:
        """Combine two partial results, on the host. They come in no particular order."""
        return {name: first[name] + second[name] for name in first}

    def finish(self, merged: Arrays) -> Summary:
        """The outputs that are not maps, from the partial results of the whole map."""
        return Summary()


class Resampler(Stage):
    """A stage that moves pixels. It gets a pass of its own, cut on its output's grid."""

    @abstractmethod
    def reads(self, core: Window) -> Window:
        """The input pixels, at least one, that the output pixels of `core` are made from."""


class Op(Settings, ABC):
    """One step of a workflow.

    Parameters
    ----------
    input
        The step whose output this one reads. By default it reads the source.
    mask
        A step whose output, where it is above 0, keeps a pixel for this one.
    """

    op: ClassVar[str]

    input: str | None = None
    mask: str | None = None

    def including(self, earlier: "Op") -> "Op | None":
        """An op that reads the input of `earlier` and does the work of both, if that is better."""
        return None

    @abstractmethod
    def bind(self, upstream: Upstream) -> Stage:
        """Check this step against its input, raising InputError, and load what it needs."""
