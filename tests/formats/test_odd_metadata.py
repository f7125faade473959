"""Whatever stands in the place of a file's metadata, it opens or is refused with a cause."""

import contextlib

import numpy as np
import pytest

from tests.formats.test_axes_and_positions import FLAT, POINTS
from tests.formats.test_cropped_spectra import FILES
from tests.formats.test_layouts import HEIGHT, LIVE, WIDTH, A, X, Y, h5oina, hspy, nxdata
from tests.reading import opened, write
from xrfmap.errors import InputError
from xrfmap.sources.info import describe

ODD = [
    *("", "text", [b"a", b"b"], True, 0, -1, 1e300, np.nan, np.inf, 1j),
    *(np.zeros(0), np.zeros((2, 3)), np.full(3, np.nan), np.full(20, np.inf), np.arange(17)[::-1]),
    *(np.zeros(20), np.ones((20, 2), bool), np.full(1000, 1e300), np.arange(1000, dtype="u1")),
]
VALID = [
    *FILES.values(),
    {"data": POINTS, "calibration": [[0, 0.01, 0]] * 2} | FLAT,
    hspy(A, HEIGHT, WIDTH, ("E", "keV", 0, 0.01, False)),
    h5oina("EDS", A, LIVE[0].ravel(), 10.0),
    nxdata(A, ["y", "x", "energy"])
    | {"entry/data/x": X[0], "entry/data/y": Y[:, 0], "entry/data/energy": np.arange(17) / 5}
    | {"entry/instrument/beam/wavelength": 1.0, "entry/instrument/beam/wavelength@units": "A"},
]


@pytest.mark.parametrize("seed", range(3 * len(VALID)))
def test_odd_metadata_gives_a_scan_or_a_refusal(tmp_path, seed):
    rng = np.random.default_rng(seed)
    contents = dict(VALID[seed % len(VALID)])
    for name in rng.choice(list(contents), rng.integers(1, 3)):
        contents[str(name)] = ODD[rng.integers(len(ODD))]
    with contextlib.suppress(InputError):
        told = describe(opened(write(tmp_path / "scan.h5", contents)))
        assert np.isfinite(list((told["calibration"] or {}).values())).all()
