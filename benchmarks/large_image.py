"""Time and peak memory of cleaning an image that is as large as the memory allowed for it.

    python benchmarks/large_image.py [--side 32768] [--device cpu] [--folder DIR]

It needs about 12 GB of disk in DIR, and removes its files. The peer is what one would write by
hand: scipy's median filter under dask.array's map_overlap, into zarr, and a bincount of that.
It is timed on the first rows, builds no pyramid, and also serves as the check of the values.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import zarr
from measuring import peak_memory, print_table, processor

LIMIT = 2e9
WORKFLOW = """\
steps:
  clean:     {op: median, size: 3, mode: nearest}
  histogram: {op: histogram, input: clean}
"""
PEER = """
import sys, dask.array as da, numpy as np, scipy.ndimage
image = da.from_zarr(sys.argv[1])
median = lambda block: scipy.ndimage.median_filter(block, 3, mode="nearest")
image.map_overlap(median, depth=1, boundary="none", dtype=image.dtype).to_zarr(sys.argv[2])
da.bincount(da.from_zarr(sys.argv[2]).ravel(), minlength=65536).compute()
"""
ROWS = 512


def write_image(path: Path, side: int) -> None:
    """Waves under noise, with hot pixels, written a band at a time."""
    random, x = np.random.default_rng(0), np.arange(side, dtype=np.float32) / side
    with path.open("wb") as file:
        header = {"descr": "<u2", "fortran_order": False, "shape": (side, side)}
        np.lib.format.write_array_header_1_0(file, header)
        for top in range(0, side, ROWS):
            waves = np.outer(np.cos(13 * x[top : top + ROWS]), 900 * np.sin(20 * x)) + 1000
            band = waves.astype("<u2") + random.integers(0, 64, waves.shape, np.uint16)
            band.ravel()[random.integers(0, band.size, band.size // 1000)] = 65535
            band.tofile(file)


def measure(folder: Path, side: int, device: str) -> list[tuple[str, int, float]]:
    image, workflow, store = folder / "image.npy", folder / "workflow.yaml", folder / "result.zarr"
    write_image(image, side)
    workflow.write_text(WORKFLOW)
    xrfmap = [Path(sys.executable).with_name("xrfmap")]
    run = [*xrfmap, "run", workflow, image, "-o", store, "--device", device]
    rows = [("xrfmap: median, histogram, pyramid", *peak_memory(run))]
    rows.append(("xrfmap report", *peak_memory([*xrfmap, "report", store])))
    for name in ("tiff", "nexus"):
        export = [*xrfmap, "export", store, "--format", name, "-o", folder / "export" / name]
        rows.append((f"xrfmap export --format {name}", *peak_memory(export)))
        if name == "tiff":
            last_exported_row = np.array(
                tifffile.memmap(folder / "export/tiff/clean/clean.tif")[-1]
            )
        shutil.rmtree(folder / "export")

    part = np.load(image, mmap_mode="r")[: side // 8]
    zarr.create_array(folder / "part.zarr", data=np.array(part), chunks=(2048, 2048))
    peer = [sys.executable, "-c", PEER, folder / "part.zarr", folder / "peer.zarr"]
    rows.append(("dask and scipy, on an eighth of it", *peak_memory(peer)))

    result, inner = zarr.open_group(store, mode="r"), slice(len(part) - 1)
    if not np.array_equal(
        result["clean/data"][inner], zarr.open_array(folder / "peer.zarr")[inner]
    ):
        sys.exit("the median differs from scipy's")
    if result["histogram/data"][...].sum() != side**2:
        sys.exit("the histogram does not count every pixel")
    if not np.array_equal(last_exported_row, result["clean/data"][-1]):
        sys.exit("the TIFF differs from the store")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=32_768)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rows = measure(Path(folder), options.side, options.device)
    print(f"{options.side:,} x {options.side:,} uint16, {options.device}, {processor()}")
    print_table(
        ["Command", "Peak memory", "Time"],
        [(name, f"{peak / 1e9:.2f} GB", f"{seconds:.1f} s") for name, peak, seconds in rows],
    )
    if max(peak for _, peak, _ in rows[:-1]) > LIMIT:
        sys.exit(f"xrfmap took more than {LIMIT / 1e9:g} GB")


if __name__ == "__main__":
    main()
