"""The fit kernels alone, on spectra of the standard map that are already on the device.

    python benchmarks/fit_kernels.py [--device cpu|gpu] [--counts 2400]

The CPU's figures are for one core. Its `poisson` is faster with fewer counts a pixel.
"""

import argparse
import time

import numpy as np
from measuring import card, print_table, processor
from workload import CHANNELS, COUNTS

from xrfmap.fields import CUBE, Field
from xrfmap.grid import Window
from xrfmap.kernels.device import Device
from xrfmap.ops.fit.methods import METHODS
from xrfmap.ops.fit.templates import from_model
from xrfmap.physics.phantom import Phantom

SHAPE = (64, 64)
# The pixels of one piece of a job, and on a GPU enough to fill the card.
BATCHES = {"cpu": (512,), "gpu": (4096, 262_144)}


def standard_problems(counts: float) -> tuple[np.ndarray, dict]:
    phantom = Phantom(SHAPE, CHANNELS, counts)
    expected = phantom.abundance(Window.covering(SHAPE)) @ phantom.spectra
    spectra = np.random.default_rng(0).poisson(expected).astype(np.uint32)
    field = Field(CUBE, spectra.shape, spectra.dtype)
    template = from_model(phantom.model, field, None, pyxrf=False).templates[0]
    total = spectra.sum(axis=(0, 1), dtype=float)[slice(*template.channels)]
    problems = {name: kind(template, True, 1e-6, total).problem for name, kind in METHODS.items()}
    return spectra.reshape(-1, CHANNELS), problems


def rate(device: Device, method: str, problem, spectra: np.ndarray, pixels: int) -> float:
    """Spectra a second: the median over runs that take turns on different batches."""
    xp, kernel = device.xp, device.kernels(method)
    held = xp.tile(xp.asarray(spectra), (max(1, 4 * pixels // len(spectra)), 1))
    clock = time.process_time if device.name == "cpu" else time.perf_counter
    seconds = []
    for batch in 3 * xp.split(held, len(held) // pixels):
        start = clock()
        kernel.fit(problem, batch, None)
        if device.name == "gpu":
            xp.cuda.get_current_stream().synchronize()
        seconds.append(clock() - start)
    return pixels / float(np.median(seconds[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=list(BATCHES))
    parser.add_argument("--counts", type=float, default=COUNTS, help="in a pixel, on average")
    arguments = parser.parse_args()
    device = Device(arguments.device)
    spectra, problems = standard_problems(arguments.counts)
    batches = BATCHES[device.name]
    rows = [
        (f"`{method}`", *(f"{rate(device, method, problem, spectra, n):,.0f}" for n in batches))
        for method, problem in problems.items()
    ]
    if device.name == "gpu":
        print(card())
    print(processor())
    print_table(("Method", *(f"Spectra/s, {n:,} at once" for n in batches)), rows)


if __name__ == "__main__":
    main()
