"""A tiny job with a known result, and the archive of what the service writes for it.

    python -m tests.compatibility.sample

writes the archive of a new format. That of a released format is never made again.
"""

import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from tests.service.harness import running
from xrfmap import ops
from xrfmap.store.record import FORMAT_VERSION

ENERGY = 0.04 * np.arange(256)
IRON = 20_000.0 + 1_000 * np.arange(12).reshape(3, 4)
COPPER = IRON[::-1] / 2
MASK = np.arange(12).reshape(3, 4) > 0
MODEL = {
    "calibration": {"offset": 0, "gain": 0.04},
    "resolution": {"noise": 0.2, "fano": 0.001},
    "incident_energy": 12,
    "range": [5, 10],
    "lines": ["Fe_Ka1", "Cu_Ka1"],
    "scatter": False,
}


def _peak(centre):
    shape = np.exp(-0.5 * ((ENERGY - centre) / (0.2 / 2.355)) ** 2)
    return shape / shape.sum()


CUBE = np.rint(IRON[..., None] * _peak(6.404) + COPPER[..., None] * _peak(8.048)).astype("u2")


def archive(number):
    return Path(__file__).with_name(f"format{number}.zip")


def write_archive(folder):
    steps = {
        "counts": ops.Reduce("sum", over="channel"),
        "spectrum": ops.Reduce("sum", over="pixels", calibration=MODEL["calibration"]),
        "total": ops.Reduce("sum", over="all"),
        "elements": ops.Fit(model=MODEL),
    }
    np.save(folder / "scan.npy", CUBE)
    with running(folder, "serve", "--device", "cpu", "--threads", 1, "--workers", 1) as service:
        job = service.client.submit(
            folder / "scan.npy", steps, folder / "result.zarr", block=(2, 4), mask=MASK
        )
        job.wait()
    with zipfile.ZipFile(archive(FORMAT_VERSION), "x", zipfile.ZIP_DEFLATED) as packed:
        for path in sorted([*folder.glob("result.zarr/**/*"), *folder.glob("state/jobs/*")]):
            if path.is_file():
                packed.write(path, path.relative_to(folder))


if __name__ == "__main__":
    # The record names its submitter.
    os.environ["LOGNAME"] = "xrfmap"
    with tempfile.TemporaryDirectory() as temporary:
        write_archive(Path(temporary))
