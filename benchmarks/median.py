"""The median kernels beside their peers, on one core or one GPU, with the image in memory.

    python benchmarks/median.py [--device cpu|gpu]

On the CPU, silx and OpenCV take part if they are installed. A peer's result must equal xrfmap's.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable

import numpy as np
from measuring import card, print_table, processor

from xrfmap.grid import Window
from xrfmap.kernels.device import GPU, Array, Device

DTYPES, SIZES = ("float32", "uint16"), range(3, 22, 2)
SIDES = {"cpu": 2048, "gpu": 8192}
# A filter gets as many rows of the image as take this long, or all of them.
SECONDS = 0.03
# Returns None for a window that it does not support.
Filter = Callable[[Array, int], Array | None]


def filters(device: Device) -> dict[str, Filter]:
    def ours(image: Array, size: int) -> Array:
        whole = Window.covering(image.shape)
        return device.kernels("median").median(image[None], (size, size), whole, "nearest", 0)[0]

    if device.name == "gpu":
        from cupyx.scipy.ndimage import median_filter

        return {"xrfmap": ours, "cupyx": functools.partial(median_filter, mode="nearest")}

    from scipy.ndimage import median_filter

    found = {"xrfmap": ours, "scipy": functools.partial(median_filter, mode="nearest")}
    os.environ["OMP_NUM_THREADS"] = "1"
    with contextlib.suppress(ImportError):
        from silx.math import medfilt2d

        found["silx"] = functools.partial(medfilt2d, mode="nearest")
    with contextlib.suppress(ImportError):
        import cv2

        cv2.setNumThreads(1)
        found["OpenCV"] = lambda image, size: cv2.medianBlur(image, size) if size <= 5 else None
    return found


def compile_on_gpu(name: str, size: int, dtype: str) -> None:
    """Leave a filter's kernel in CuPy's cache on disk."""
    filters(GPU)[name](GPU.xp.asarray(np.zeros((1, SIDES["gpu"]), dtype)), size)


def rate(device: Device, function: Filter, ours: Filter, image: Array, size: int) -> float:
    """Mpixel/s, or NaN if `function` does not support the window."""
    clock = time.process_time if device.name == "cpu" else time.perf_counter

    def timed(rows: int) -> tuple[Array | None, float]:
        start = clock()
        filtered = function(image[:rows], size)
        if device.name == "gpu":
            device.xp.cuda.get_current_stream().synchronize()
        return filtered, clock() - start

    if function(image[:1], size) is None:
        return np.nan
    rows = len(image) // 32
    filtered, seconds = timed(rows)
    if not np.array_equal(device.to_host(filtered), device.to_host(ours(image[:rows], size))):
        raise SystemExit(f"{function} disagrees with xrfmap on {image.dtype} at size {size}")
    while rows < len(image) and seconds < SECONDS:
        rows *= 2
        seconds = timed(rows)[1]
    repeats = 2 if seconds > SECONDS else 8
    times = [seconds, *(timed(rows)[1] for _ in range(repeats))]
    return image[:rows].size / statistics.median(times) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SIDES), default="cpu")
    device = Device(parser.parse_args().device)
    if device.name == "gpu":
        # Forty kernels take a minute in one process, whose threads the compiler takes in turn.
        with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 16)) as pool:
            cases = itertools.product(("xrfmap", "cupyx"), SIZES[::-1], DTYPES)
            pool.starmap(compile_on_gpu, cases, chunksize=1)
    noise = np.random.default_rng(0).random((SIDES[device.name],) * 2, np.float32) * 65535
    images = [device.xp.asarray(noise.astype(dtype)) for dtype in DTYPES]
    peers = filters(device)
    rows = []
    for image, size in itertools.product(images, SIZES):
        rates = [rate(device, peer, peers["xrfmap"], image, size) for peer in peers.values()]
        cells = ["-" if np.isnan(n) else f"{n:,.{0 if n > 100 else 2}f}" for n in rates]
        rows.append([image.dtype, size, *cells, f"{rates[0] / rates[1]:.1f}"])
    if device.name == "gpu":
        print(card())
    print(f"{processor()}; Mpixel/s\n")
    print_table(["dtype", "window", *peers, f"times {list(peers)[1]}"], rows)


if __name__ == "__main__":
    main()
