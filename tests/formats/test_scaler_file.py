"""The keys `scalers` and `skip_points`."""

import json

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xrfmap
from tests.formats.mda_files import fly_scan
from tests.formats.test_other_formats import I0, SPECTRA, mesh, spec_file
from tests.reading import by_detector, counts, opened, snaked, summed, write
from xrfmap.api.batch import list_batch
from xrfmap.engine.workflow import as_workflow
from xrfmap.errors import InputError

CUBE, SECONDS = SPECTRA[0], np.full((3, 4), 0.5)
POINTS = CUBE.reshape(12, -1)
Y, X = np.mgrid[:3, :4].astype(float)
TOTAL = {"s": {"op": "reduce", "stat": "sum", "over": "channel"}}


def after(count, values):
    return np.concatenate([np.full_like(values[:count], 77), values])


@pytest.mark.parametrize("spectra", ["grid", "list", "rows"])
@pytest.mark.parametrize("scalers", ["mda", "spec", "images", "lists", "map"])
def test_scalers_of_any_file_for_spectra_stored_in_any_way(tmp_path, spectra, scalers):
    own = {"i0": 0 * I0, "live_time": SECONDS / 2}
    path, keys = tmp_path / "xrf.h5", {}
    if spectra == "rows":
        for y in range(3):
            write(tmp_path / f"r{y}.h5", {"data": CUBE[y]} | {k: v[y] for k, v in own.items()})
        path = tmp_path / "r{row}.h5"
    elif spectra == "list":
        write(path, {"data": POINTS} | {k: v.ravel() for k, v in own.items()})
        keys = {"shape": (3, 4)}
    else:
        write(path, {"data": CUBE} | own)
    other, values = tmp_path / "other", {"I0": I0, "x": X / 2, "y": Y}
    {
        "mda": lambda: fly_scan(other, I0 * SECONDS, SECONDS),
        "spec": lambda: spec_file(other, mesh(spectra=SPECTRA[:0])),
        "images": lambda: write(other, values),
        "lists": lambda: write(other, {name: each.ravel() for name, each in values.items()}),
        "map": lambda: write(other, values | {"data": SPECTRA[1]}),
    }[scalers]()
    source = opened(path, scalers=other, **keys)
    assert_array_equal(summed(source), CUBE)
    assert_allclose(summed(source.scaler("i0")), I0)
    assert_array_equal(summed(source.scaler("live_time")), SECONDS / 2)
    assert_array_equal(source.field.coords["x"].values, X[0] / 2)
    assert not source.warnings


def test_the_other_file_gives_the_shape_and_the_snake(tmp_path):
    path = write(tmp_path / "xrf.h5", {"data": snaked(CUBE)})
    other = spec_file(tmp_path / "a.dat", mesh(snake=True, spectra=SPECTRA[:0]))
    source = opened(path, scalers=other, axes="point,channel")
    assert_array_equal(summed(source), CUBE)
    assert_array_equal(summed(source.scaler("i0")), I0)


@pytest.mark.parametrize("shape", [(2, 4), (4, 4), (3, 3), (3, 5), (4, 3)])
def test_scalers_of_another_shape_are_refused(tmp_path, shape):
    path = write(tmp_path / "xrf.h5", {"data": CUBE})
    with pytest.raises(InputError, match=r"scalers: .* may be of another scan"):
        opened(path, scalers=write(tmp_path / "other.h5", {"i0": counts(*shape)}))


def test_a_file_with_the_scalers_of_two_scans_needs_the_group(tmp_path):
    path = write(tmp_path / "xrf.h5", {"data": CUBE})
    other = write(tmp_path / "other.h5", {"a/i0": 0 * I0, "b/i0": I0})
    with pytest.raises(InputError, match="name the scan's group"):
        opened(path, scalers=other)
    assert_array_equal(summed(opened(path, scalers=f"{other}::/b").scaler("i0")), I0)


@pytest.fixture
def beamtime(tmp_path):
    for folder in ("xrf", "mda"):
        (tmp_path / folder).mkdir()
    for number in (11, 12, 13):
        write(tmp_path / f"xrf/2xfm_00{number}_2xfm3__0.h5", {"data": CUBE})
    for name, level in (("2xfm_0011", 11), ("2xfm_0012", 12), ("2xfm", 1)):
        fly_scan(tmp_path / f"mda/{name}.mda", level * SECONDS, SECONDS)
    return tmp_path


@pytest.mark.parametrize("pattern", ["mda/{scan}.mda", "{folder}/../mda/{scan}.mda"])
def test_each_map_gets_its_own_scalers_or_none(beamtime, pattern):
    (beamtime / "w.yaml").write_text(json.dumps({"input": {"scalers": pattern}, "steps": TOTAL}))
    workflow = as_workflow(beamtime / "w.yaml")
    *paired, alone = list_batch([str(beamtime)], beamtime / "out", workflow=workflow).jobs
    for job, level in zip(paired, (11, 12), strict=True):
        scan = xrfmap.open_scan(job.source, scalers=workflow.input.scalers)
        assert_allclose(scan.scalers["i0"], level)
    with pytest.raises(InputError, match=r"there is no .*2xfm_0013\.mda"):
        xrfmap.run(alone.source, workflow, alone.output)


def test_one_scans_scalers_are_not_used_for_another(beamtime):
    named = beamtime / "mda/2xfm_0011.mda"
    workflow = as_workflow(TOTAL).with_input(scalers=named)
    with pytest.raises(InputError, match=r"cannot be of both.*\{scan\}"):
        list_batch([str(beamtime / "xrf")], beamtime / "out", workflow=workflow)
    with pytest.raises(InputError, match="of another scan"):
        opened(beamtime / "xrf/2xfm_0012_2xfm3__0.h5", scalers=named)
    source = opened(write(beamtime / "frames_5.h5", {"data": CUBE}), scalers=named)
    assert "numbered differently" in source.warnings[0]


def test_an_aps_fly_scan_has_the_scalers_that_xrf_maps_finds(real_data):
    aps = real_data / "aps"
    source = opened(aps / "2xfm_0011_2xfm3__0.h5", scalers=aps / "{scan}.mda")
    with h5py.File(aps / "2xfm_0011.mda.h50") as file:
        scalers = dict(zip(file["MAPS/Scalers/Names"], file["MAPS/Scalers/Values"], strict=True))
        assert_allclose(source.field.coords["x"].values, file["MAPS/Scan/x_axis"][0, :9], rtol=1e-6)
        assert_allclose(source.field.coords["y"].values, file["MAPS/Scan/y_axis"][:, 0], rtol=1e-6)
    i0, live = summed(source.scaler("i0")), by_detector(source.scaler("live_time"))
    assert_allclose(i0, scalers[b"US_IC"][:, :9], rtol=1e-6)
    assert_allclose(live[0], scalers[b"ELT"][:, :9], rtol=1e-6)
    attrs = source.scaler("i0").field.attrs
    assert (attrs["kind"], attrs["gain"]) == ("rate", pytest.approx(2e7))
    corrected = (by_detector(source).sum(axis=3) / live).sum(axis=0) / i0
    assert corrected[:, 0].mean() == pytest.approx(corrected[:, 1:].mean(), rel=0.03)


@pytest.mark.parametrize("recorded", [2, 0])
def test_skipped_points_take_their_scalers_and_positions_along(tmp_path, recorded):
    beside = {"i0": I0, "x": X, "y": Y}
    contents = {name: after(recorded, snaked(each)) for name, each in beside.items()}
    path = write(tmp_path / "a.h5", {"data": after(2, snaked(CUBE))} | contents)
    source = opened(path, axes="point,channel", skip_points=2)
    assert_array_equal(summed(source), CUBE)
    for name in ("i0", "/i0"):
        assert_array_equal(summed(source.scaler(name)), I0)


def test_points_are_skipped_in_each_row_file_and_in_the_other_file(tmp_path):
    for y in range(3):
        np.save(tmp_path / f"r{y}.npy", after(1, CUBE[y]))
    other = write(tmp_path / "other.h5", {"i0": after(1, I0.T).T})
    source = opened(tmp_path / "r{row}.npy", skip_points=1, scalers=other)
    assert_array_equal(summed(source), CUBE)
    assert_array_equal(summed(source.scaler("i0")), I0)


@pytest.mark.parametrize("skipped", [0, 1])
def test_skip_points_counts_the_frame_of_an_erase(tmp_path, skipped):
    frames = {"entry/instrument/detector/data": after(1, POINTS)[:, None]}
    ticks = {"entry/instrument/NDAttributes/CHAN1SCA0": np.r_[1, np.full(12, 8e6)]}
    source = opened(
        write(tmp_path / "a.h5", frames | ticks), skip_points=skipped, shape=(1, 13 - skipped)
    )
    assert_array_equal(summed(source)[0], after(1, POINTS)[skipped:])


def test_skip_points_of_an_array_and_of_what_is_no_list(tmp_path):
    scan = xrfmap.open_scan(after(1, POINTS), shape=(3, 4), skip_points=1)
    assert_array_equal(scan.to_xarray(), CUBE)
    with pytest.raises(InputError, match="applies to a list of points"):
        opened(write(tmp_path / "a.h5", {"data": CUBE}), skip_points=1)
    with pytest.raises(InputError, match="has only 12 points"):
        opened(write(tmp_path / "b.h5", {"data": POINTS}), shape=(3, 4), skip_points=12)


def test_a_store_is_stale_once_its_file_of_scalers_has_changed(beamtime, run_cpu):
    scan, mda = beamtime / "xrf/2xfm_0011_2xfm3__0.h5", beamtime / "mda/2xfm_0011.mda"
    steps = TOTAL | {"n": {"op": "normalize", "input": "s", "by": "i0"}}
    job = {"output": beamtime / "out.zarr", "scalers": mda}
    run_cpu(scan, steps, **job)
    fly_scan(mda, I0 * SECONDS, SECONDS)
    with pytest.raises(InputError, match="--overwrite"):
        run_cpu(scan, steps, **job)
