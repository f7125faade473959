"""The median kernels beside their peers, on one core or one GPU, with the image in memory.

python benchmarks/median.py [--device cpu|gpu]
"""

import argparse
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from measuring import median_seconds, print_table, processor

from xrfmap.grid import Window
from xrfmap.kernels.device import Array, Device

SIZES = (3, 5, 7, 11, 15, 17, 21)
Filter = Callable[[Array, int], Array]


def filters(device: Device) -> dict[str, Filter]:
    def ours(image: Array, size: int) -> Array:
        whole = Window.covering(image.shape)
        return device.kernels("median").median(image[None], (size, size), whole, "nearest", 0)[0]

    if device.name == "gpu":
        from cupyx.scipy import ndimage
    else:
        from scipy import ndimage
    found = {"xrfmap": ours, "ndimage": functools.partial(ndimage.median_filter, mode="nearest")}
    if device.name == "cpu":
        with contextlib.suppress(ImportError):
            from silx.math import medfilt2d

            found["silx"] = functools.partial(medfilt2d, mode="nearest")
        with contextlib.suppress(ImportError):
            import cv2

            cv2.setNumThreads(1)
            found["OpenCV"] = lambda image, size: cv2.medianBlur(image, size) if size <= 5 else None
    return found


def rate(device: Device, function: Filter, image: Array, size: int) -> float:
    """Mpixel/s, on as many rows as take a moment."""

    def call(rows: int) -> Any:
        filtered = function(image[:rows], size)
        if device.name == "gpu":
            device.xp.cuda.get_current_stream().synchronize()
        return filtered

    rows = len(image) // 32
    if (first := call(rows)) is None:
        return np.nan
    if not (first == filters(device)["xrfmap"](image[:rows], size)).all():
        raise SystemExit(f"{function} disagrees with xrfmap at size {size}")
    while rows < len(image) and median_seconds(functools.partial(call, rows), 1) < 0.05:
        rows *= 2
    return image[:rows].size / median_seconds(functools.partial(call, rows)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    device = Device(parser.parse_args().device)
    side = 8192 if device.name == "gpu" else 2048
    noise = device.xp.asarray(np.random.default_rng(0).random((side, side), np.float32) * 65535)
    peers, rows = filters(device), []
    for dtype in ("float32", "uint16"):
        for size in SIZES:
            rates = [rate(device, peer, noise.astype(dtype), size) for peer in peers.values()]
            cells = ["-" if np.isnan(value) else f"{value:,.2f}" for value in rates]
            rows.append([dtype, size, *cells, f"{rates[0] / rates[1]:.1f}"])
    if device.name == "gpu":
        print(device.xp.cuda.runtime.getDeviceProperties(0)["name"].decode())
    print(f"{processor()}; Mpixel/s\n")
    print_table(["dtype", "window", *peers, "times ndimage"], rows)


if __name__ == "__main__":
    main()
