"""Zarr in a .zip, HyperSpy's .zspy, and results that have lost a chunk."""

import shutil

import numpy as np
import pytest
import xarray
import zarr
from numpy.testing import assert_array_equal

from tests.reading import counts, opened, summed
from xrfmap import InputError, RunError, ops

CUBE = counts(4, 6, 16)


def zipped(folder, with_folder=False):
    where = (folder.parent, folder.name) if with_folder else (folder,)
    return shutil.make_archive(folder, "zip", *where)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("with_folder", [False, True])
def test_a_zipped_dataset(tmp_path, zarr_format, with_folder):
    arrays = {"d": (("y", "x", "channel"), CUBE), "i0": (("y", "x"), CUBE[..., 0])}
    scan = xarray.Dataset(arrays, {"x": np.arange(6) / 2}).chunk(y=1)
    scan.to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format, consolidated=False)
    source = opened(zipped(tmp_path / "a.zarr", with_folder))
    assert_array_equal(summed(source), CUBE)
    assert_array_equal(summed(source.scaler("i0")), CUBE[..., 0])
    assert_array_equal(source.field.coords["x"].values, scan.x)


def test_a_job_on_a_zip_store(tmp_path, run_cpu):
    with zarr.storage.ZipStore(path := tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=CUBE, chunks=(1, 3, 16))
    result = run_cpu(path, {"n": ops.Reduce("sum", over="channel")}, block=(2, 3))
    assert_array_equal(result["n"], CUBE.sum(axis=2))


def test_a_damaged_zip_gives_its_values_or_an_error(tmp_path):
    with zarr.storage.ZipStore(path := tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=CUBE, chunks=(2, 6, 16))
    whole, rng, refused = path.read_bytes(), np.random.default_rng(0), 0
    for number in range(60):
        content = bytearray(whole[: rng.integers(len(whole))] if number < 5 else whole)
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        (damaged := tmp_path / f"{number}.zip").write_bytes(content)
        try:
            assert_array_equal(summed(opened(damaged)), CUBE)
        except (InputError, RunError):
            refused += 1
    assert refused > 5


def test_hyperspy(tmp_path):
    signal = zarr.open_group(tmp_path / "a.zspy", zarr_format=2).create_group("Experiments/map")
    signal.create_array("data", data=CUBE)
    signal.create_array("learning_results/factors", data=CUBE[0])
    signal.create_group("metadata/Acquisition_instrument/SEM/Detector/EDS").attrs["live_time"] = 0.2
    axes = [(2.0, 1.0, "µm"), (0.5, 0.0, "µm"), (10.0, -50.0, "eV")]
    for index, (scale, offset, units) in enumerate(axes):
        keys = {"scale": scale, "offset": offset, "units": units, "navigate": index < 2}
        signal.create_group(f"axis-{index}", attributes=keys)
    for source in opened(tmp_path / "a.zspy"), opened(zipped(tmp_path / "a.zspy")):
        assert_array_equal(summed(source), CUBE)
        assert_array_equal(source.field.coords["y"].values, [1, 3, 5, 7])
        assert (summed(source.scaler("live_time")) == 0.2).all()
        np.testing.assert_allclose(source.field.calibration.energy(np.arange(2)), [-0.05, -0.04])


def test_chunks_in_folders_that_the_metadata_does_not_mention(tmp_path):
    keys = {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}
    zarr.create_array(path := tmp_path / "a.zarr", data=CUBE, chunks=(1, 6, 16), **keys)
    text = (path / ".zarray").read_text()
    (path / ".zarray").write_text(text.replace('"dimension_separator": "/",', ""))
    with pytest.raises(InputError, match="dimension_separator"):
        opened(path)


@pytest.fixture
def result(run_cpu):
    return run_cpu(CUBE, {"n": ops.Reduce("sum", over="channel")}, block=(2, 6)).path


def test_a_lost_chunk_of_a_result_is_named(result, run_cpu):
    source = opened(f"{result}::/n")
    assert_array_equal(summed(opened(f"{zipped(result)}::/n")), CUBE.sum(axis=2))
    (chunk := max((result / "n/data").glob("c.*"))).unlink()
    lost = f"n/data/{chunk.name} is missing"
    with pytest.raises(RunError, match=lost):
        summed(source)
    for location in f"{result}::/n", result / "n/data", f"{zipped(result)}::/n":
        with pytest.raises(InputError, match=lost):
            opened(location, skip_bad_chunks=True)
    with pytest.raises(InputError, match=f"mask: .*{lost}"):
        run_cpu(CUBE, {"n": ops.Flip(axis="y")}, mask=f"{result}::/n")


@pytest.mark.parametrize("kept", [0, 20])
def test_a_chunk_of_a_result_that_was_cut(result, kept):
    chunk = max((result / "n/data").glob("c.*"))
    chunk.write_bytes(chunk.read_bytes()[:kept])
    with pytest.raises(RunError, match="corrupt"):
        summed(opened(f"{result}::/n"))


def test_a_result_without_its_record_is_no_plain_store(result):
    (result / "zarr.json").unlink()
    with pytest.raises(InputError, match="lost its record"):
        opened(result / "n")
