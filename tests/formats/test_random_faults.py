"""Maps of known values, in each layout and with random faults, come back right or are refused.

XRFMAP_FAULT_SEEDS sets how many maps each layout gets.
"""

import os
from dataclasses import dataclass

import h5py
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose

from tests.formats.mda_files import step_scan
from tests.reading import by_detector, opened, snaked, write
from xrfmap.errors import InputError

SEEDS = int(os.environ.get("XRFMAP_FAULT_SEEDS", "6"))
CHANNELS = 128


@dataclass
class Scan:
    """A scan with two detectors. Its methods give what a writer would store, as acquired."""

    rng: np.random.Generator
    spectra: np.ndarray
    i0: np.ndarray
    snake: bool
    points: int
    lost: np.ndarray
    packing: dict
    ahead: bool

    @classmethod
    def random(cls, seed, faults):
        rng = np.random.default_rng(seed)
        ny, nx = rng.integers(4, 9, 2).tolist()
        has = {fault: fault in faults and rng.random() < 0.6 for fault in ALL}
        terms = [
            {"scale_factor": 0.5},
            {"scale_factor": 0.25, "add_offset": -8.0, "_FillValue": -9},
        ]
        return cls(
            rng,
            rng.poisson(2, (2, ny, nx, CHANNELS)).astype("u2"),
            rng.uniform(900, 1100, (ny, nx)).round(),
            has["snaked"],
            int(rng.integers(nx + 1, ny * nx)) if has["stopped"] else ny * nx,
            (rng.random(ny) < 0.3) & has["lost"] & (np.arange(ny) > 1) & (np.arange(ny) < ny - 1),
            terms[rng.integers(2)] if has["packed"] else {},
            rng.random() < 0.5,
        )

    @property
    def shape(self):
        return self.i0.shape

    @property
    def positions(self):
        y, x = np.indices(self.shape)
        return 2 + 0.25 * y, -1 + 0.5 * x

    def turned(self, values):
        return snaked(values).reshape(values.shape) if self.snake else values

    @property
    def reached(self):
        return np.arange(self.i0.size).reshape(self.shape) < self.points

    @property
    def measured(self):
        return self.turned(self.reached & ~self.lost[:, None])

    def plane(self, values):
        """The motors and counters go on in a row that the detector lost."""
        return self.turned(values) * self.reached

    def cube(self, values):
        written = (self.reached & ~self.lost[:, None]).reshape(
            *self.shape, *[1] * (values.ndim - 2)
        )
        if not self.packing:
            return self.turned(values) * written
        stored = (self.turned(values) - self.packing.get("add_offset", 0)) / self.packing[
            "scale_factor"
        ]
        return np.where(written, stored, self.packing.get("_FillValue", 0)).astype("i2")

    def listed(self, grid):
        points = grid.reshape(-1, *grid.shape[2:])
        return points if self.ahead else points[: self.points]

    def dataset(self, name, stored):
        """The spectra in a random kind of storage, with their packing."""
        chunks = tuple(int(self.rng.choice([1, 3, size, size])) for size in stored.shape[:-1])
        keys = {"chunks": (*np.minimum(chunks, stored.shape[:-1]), stored.shape[-1])}
        keys = [{}, keys, keys | {"compression": "gzip"}][self.rng.integers(3)]
        return {name: {"data": stored, **keys}} | {
            f"{name}@{k}": v for k, v in self.packing.items()
        }

    @property
    def total(self):
        return self.cube(self.spectra.sum(axis=0, dtype="u2"))

    @property
    def together(self):
        return self.cube(np.moveaxis(self.spectra, 0, 2))

    def beside(self, arrange=lambda plane: plane, names=("y", "x", "i0")):
        planes = (*self.positions, self.i0)
        return {name: arrange(self.plane(p)) for name, p in zip(names, planes, strict=True)}


def plain(scan, path):
    return opened(write(path, scan.dataset("data", scan.total) | scan.beside()))


def points(scan, path):
    return opened(
        write(path, scan.dataset("data", scan.listed(scan.together)) | scan.beside(scan.listed))
    )


def virtual(scan, path):
    layout = h5py.VirtualLayout(scan.total.shape, scan.total.dtype)
    for y, row in enumerate(scan.total):
        if scan.reached[y].any() and not scan.lost[y]:
            part = write(path.with_name(f"{path.name}-{y}"), {"row": row})
            layout[y] = h5py.VirtualSource(part.name, "row", row.shape)
    with h5py.File(path, "w") as file:
        fill = scan.packing.get("_FillValue", 0)
        file.create_virtual_dataset("data", layout, fill).attrs.update(scan.packing)
    return opened(write(path, scan.beside()))


def pyxrf(scan, path):
    y, x, i0 = scan.beside().values()
    contents = scan.dataset("xrfmap/detsum/counts", scan.total) | {
        "xrfmap/scalers/name": [b"i0"],
        "xrfmap/scalers/val": i0[..., None],
        "xrfmap/positions/name": [b"x_pos", b"y_pos"],
        "xrfmap/positions/pos": [x, y],
    }
    return opened(write(path, contents))


def maps(scan, path):
    contents = scan.dataset("MAPS/mca_arr", np.moveaxis(scan.total, 2, 0)) | {
        "MAPS/scalers": [scan.plane(scan.i0)],
        "MAPS/scaler_names": [b"US_IC"],
        "MAPS/y_axis": scan.positions[0][:, 0],
        "MAPS/x_axis": scan.positions[1][0],
    }
    return opened(write(path, contents))


def raw_maps(scan, path):
    for name, spectra in zip("ab", scan.spectra, strict=True):
        write(path, scan.dataset(f"MAPS_RAW/data_{name}", np.moveaxis(scan.cube(spectra), 2, 0)))
    return opened(path, snake=scan.snake)


def larch(scan, path):
    y, x, i0 = scan.beside().values()
    contents = scan.dataset("xrmmap/mcasum/counts", scan.total) | {
        "xrmmap@Last_Row": (scan.points - 1) // scan.shape[1],
        "xrmmap/scalars/I0": i0,
        "xrmmap/positions/pos": np.dstack([x, y]),
    }
    return opened(write(path, contents))


def bliss(scan, path):
    names = [f"1.1/instrument/{name}" for name in ("sampz/value", "sampy/value", "i0/data")]
    contents = scan.beside(scan.listed, names)
    for index, spectra in enumerate(scan.spectra):
        name = f"1.1/instrument/fx_det{index}/spectrum"
        contents |= scan.dataset(name, scan.listed(scan.cube(spectra)))
    if scan.rng.random() < 0.5:
        for axis, size in zip(("slow", "fast"), scan.shape, strict=True):
            contents[f"1.1/instrument/fscan_parameters/{axis}_npoints"] = size
    return opened(write(path, contents))


def nexus(scan, path):
    order = [(0, 1, 2), (1, 0, 2), (2, 0, 1)][scan.rng.integers(3)]
    contents = scan.dataset("e/d/counts", scan.total.transpose(order)) | {
        "e/d@NX_class": "NXdata",
        "e/d@signal": "counts",
        "e/d@axes": [("sample_y", "sample_x", "energy")[axis] for axis in order],
        "e/d/sample_y": scan.positions[0][:, 0],
        "e/d/sample_x": scan.positions[1][0],
    }
    if "scale_factor" in scan.packing:
        scale = contents["e/d/counts_scaling_factor"] = contents.pop("e/d/counts@scale_factor")
        contents["e/d/counts_offset"] = contents.pop("e/d/counts@add_offset", 0) / scale
    return opened(write(path, contents))


def xspress3_file(scan, path, frames):
    factors = {f"entry/instrument/NDAttributes/CHAN{n}DTFactor": np.ones(len(frames)) for n in "12"}
    return write(path, scan.dataset("entry/instrument/detector/data", frames) | factors)


def xspress3(scan, path):
    xspress3_file(scan, path, scan.listed(scan.together))
    return opened(path, shape=scan.shape, snake=scan.snake)


def row_files(scan, path):
    step = scan.rng.choice([1, 10])
    for y, (row, reached) in enumerate(zip(scan.together, scan.reached, strict=True)):
        if reached.any() and (scan.ahead or not scan.lost[y]):
            file = path.with_name(f"{path.name}_{(y + 1) * step}")
            xspress3_file(scan, file, row if scan.ahead else row[reached])
    return opened(path.with_name(path.name + "_{row}"), snake=scan.snake)


def hyperspy(scan, path):
    axes = {f"Experiments/s/axis-{i}@units": unit for i, unit in enumerate(("um", "um", "keV"))}
    return opened(write(path, scan.dataset("Experiments/s/data", scan.total) | axes))


def zarr_store(scan, path):
    keys = {"zarr_format": int(scan.rng.choice([2, 3])), "attributes": scan.packing}
    zarr.create_array(path, data=scan.total, chunks=(scan.rng.choice([1, 2]).item(), 3, 64), **keys)
    return opened(path, snake=scan.snake)


def npy(scan, path):
    np.save(path, scan.listed(scan.total))
    return opened(path.with_suffix(".npy"), shape=scan.shape, snake=scan.snake)


def lispix(scan, path):
    scan.total.astype("<u2").tofile(path.with_suffix(".raw"))
    path.with_suffix(".rpl").write_text(
        f"width {scan.shape[1]}\nheight {scan.shape[0]}\ndepth {CHANNELS}\ndata-length 2\n"
        "data-type unsigned\nbyte-order little-endian\nrecord-by vector\n"
    )
    return opened(path.with_suffix(".rpl"), snake=scan.snake)


def mda(scan, path):
    spectra = scan.spectra * ~scan.lost[:, None, None]
    return opened(step_scan(path, spectra, scan.i0, np.ones((2, *scan.shape)), scan.points))


ALL = ("stopped", "lost", "packed", "snaked")
# The writers of some layouts turn a snake's rows round themselves, and some formats cannot pack.
LAYOUTS = {
    **dict.fromkeys(
        (plain, points, virtual, bliss, raw_maps, xspress3, row_files, zarr_store), ALL
    ),
    **dict.fromkeys((pyxrf, maps, larch, nexus, hyperspy), ALL[:3]),
    **dict.fromkeys((npy, lispix), ("stopped", "lost", "snaked")),
    mda: ALL[:2],
}


def assert_same_map(found, expected, message):
    """A map may end with its last measured row."""
    assert np.isnan(expected[len(found) :]).all(), message
    assert_allclose(found, expected[: len(found)], err_msg=message)


@pytest.mark.parametrize("layout", [plain, points])
@pytest.mark.parametrize("snake", [False, True])
@pytest.mark.parametrize("more", [1, 2])
def test_a_scan_that_stopped_early_in_its_second_row(tmp_path, layout, snake, more):
    scan = Scan.random(0, ())
    scan.spectra, scan.i0 = scan.spectra[:, :4, :4], scan.i0[:4, :4]
    scan.snake, scan.points, scan.lost, scan.ahead = snake, 4 + more, np.zeros(4, bool), True
    expected = np.where(scan.measured[..., None], scan.spectra.sum(axis=0), np.nan)
    assert_same_map(by_detector(layout(scan, tmp_path / "a")).sum(axis=0), expected, "")


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_a_map_comes_back_right_or_is_refused(tmp_path, layout):
    refused = []
    for seed in range(SEEDS):
        scan = Scan.random([seed, *layout.__name__.encode()], LAYOUTS[layout])
        case = f"seed {seed}: {scan.shape} {scan.points} {scan.lost.nonzero()[0]}"
        case += f" snake {scan.snake} ahead {scan.ahead} {scan.packing}"
        try:
            source = layout(scan, tmp_path / str(seed))
        except InputError as error:
            refused.append(f"{case}: {error}")
            continue
        expected = np.where(scan.measured[..., None], scan.spectra.sum(axis=0), np.nan)
        assert_same_map(by_detector(source, (3, 5)).sum(axis=0), expected, case)
        if "i0" in source.scaler_roles():
            i0 = by_detector(source.scaler("i0"), scan.shape)[0]
            measured = scan.measured[: len(i0)]
            assert_allclose(i0[measured], scan.i0[scan.measured], err_msg=case)
    assert len(refused) <= SEEDS // 5, refused
