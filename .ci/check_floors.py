"""The end of check-floors: compare its job's files with the scan, and import every module."""

import csv
import importlib
import pkgutil
from pathlib import Path

import h5py
import numpy as np
import tifffile
from numpy.testing import assert_array_equal

import xrfmap

with h5py.File("scan.h5") as scan, h5py.File("as-nexus") as nexus:
    counts = scan["entry/data/data"][...].sum(axis=2)
    assert_array_equal(nexus["entry/counts/counts"], counts)
result = xrfmap.open("result.zarr")
assert_array_equal(result["counts"], counts)
assert result.dataset("elements").attrs["agrees"]
assert_array_equal(tifffile.imread("as-tiff/counts/counts.tif"), counts)
with Path("as-csv/counts.csv").open(newline="") as table:
    assert_array_equal([float(row["counts"]) for row in csv.DictReader(table)], np.ravel(counts))

# A format or a service that the job did not use may import a name that an old library lacks.
for module in pkgutil.walk_packages(xrfmap.__path__, "xrfmap."):
    if not module.name.startswith(("xrfmap.__main__", "xrfmap.kernels.gpu.")):
        importlib.import_module(module.name)
