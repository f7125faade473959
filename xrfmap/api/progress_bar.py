"""What a job shows on standard error while it runs."""

import math
import sys
from typing import TYPE_CHECKING

from tqdm import tqdm

from xrfmap.engine.cluster import dashboard_link
from xrfmap.fields import CUBE, Field
from xrfmap.kernels.device import GPU

if TYPE_CHECKING:
    import distributed

    from xrfmap.engine.capacity import Capacity
    from xrfmap.engine.driver import Progress

_SECONDS_BETWEEN_LINES_OF_A_LOG = 10
# Two cores fit this many values with any method before a GPU's cluster is up.
_SMALL_CUBE = 100_000_000


def announce(client: "distributed.Client", capacity: "Capacity") -> None:
    print(f"Device: {capacity}", file=sys.stderr)
    if link := dashboard_link(client):
        print(f"Dashboard: {link}", file=sys.stderr)


def suggest_the_cpu(field: Field, capacity: "Capacity") -> None:
    """For a job that started a cluster of its own, and left the choice of the device to us."""
    if capacity.device == GPU and field.dims == CUBE and math.prod(field.shape) <= _SMALL_CUBE:
        print("For a map this small, --device cpu is usually done sooner.", file=sys.stderr)


class ProgressBar:
    """Pixels done, their rate and the time left. Call it with each Progress, then close it."""

    def __init__(self, label: str, shown: bool = True) -> None:
        self._label, self._shown = label, shown
        self._bar: tqdm | None = None

    def __call__(self, progress: "Progress") -> None:
        if not self._shown:
            return
        if self._bar is None:
            if progress.resumed_blocks:
                done = f"{progress.resumed_blocks:,} of {progress.total_blocks:,}"
                print(f"Resuming {self._label}: {done} blocks are done", file=sys.stderr)
            watched = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._bar = tqdm(
                desc=self._label,
                total=progress.total_pixels,
                initial=progress.resumed_pixels,
                unit="px",
                unit_scale=True,
                smoothing=0.05,
                mininterval=0.2 if watched else _SECONDS_BETWEEN_LINES_OF_A_LOG,
            )
        self._bar.update(progress.done_pixels - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
