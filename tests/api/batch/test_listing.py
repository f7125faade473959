import os
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xrfmap import InputError
from xrfmap.api.batch import list_batch
from xrfmap.engine.workflow import as_workflow

CUBE = np.ones((2, 3, 300), np.uint16)
COUNTS = {"counts": {"op": "reduce", "stat": "sum", "over": "channel"}}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scans(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(name, "w") as file:
            file["data"] = CUBE


def stores(*inputs, output="out", **keywords):
    batch = list_batch(inputs, output, **keywords)
    return {job.name: os.path.relpath(job.output, output) for job in batch.jobs}


@pytest.mark.parametrize(
    "inputs",
    [["raw"], ["raw/"], ["raw/**/*.h5"], ["raw/*"], ["raw/a", "raw/b"], ["raw/b/c/../../../raw"]],
)
def test_the_output_mirrors_the_input_tree(inputs):
    scans("raw/a/scan.h5", "raw/b/scan.h5", "raw/b/c/scan.h5")
    assert stores(*inputs) == {
        "a/scan.h5": "a/scan.zarr",
        "b/scan.h5": "b/scan.zarr",
        "b/c/scan.h5": "b/c/scan.zarr",
    }


def test_one_file_is_a_store_and_a_folder_or_glob_of_one_is_a_folder():
    scans("raw/scan.h5")
    assert stores("raw/scan.h5") == {"raw/scan.h5": "."}
    assert stores("raw/scan.h5::/data") == {"raw/scan.h5::/data": "."}
    assert stores("raw") == stores("raw/*.h5") == {"scan.h5": "scan.zarr"}


def test_a_store_keeps_its_name_when_namesakes_arrive():
    scans("raw/scan.h51")
    before = stores("raw")
    scans("raw/scan.h5", "raw/deeper/scan.h5")
    np.save("raw/scan.npy", CUBE)
    assert stores("raw") == before | {
        "scan.h5": "scan.zarr",
        "scan.npy": "scan.npy.zarr",
        "deeper/scan.h5": "deeper/scan.zarr",
    }


_NAMES = st.lists(st.sampled_from(["a", "A", ".h5", ".npy", ".zarr", "_", "é" * 40]), max_size=3)


@given(st.lists(st.lists(_NAMES.map(lambda n: "s" + "".join(n)), min_size=1, max_size=2)))
def test_stores_never_coincide_or_nest(paths):
    files = {"/".join(path) + suffix for path in paths for suffix in (".h5", ".npy")}
    files |= {"s.npy", "s.npy.h5", "S.npy", "s.h5", "s.zarr/s.h5", "x" * 252 + ".h5"}
    with tempfile.TemporaryDirectory() as folder:
        found = list(stores(*(f"{folder}/{name}" for name in files)).values())
    assert len({name.casefold() for name in found}) == len(files)
    assert not any(a.startswith(f"{b}/") for a in found for b in found)
    assert max(len(os.fsencode(Path(name).name)) for name in found) <= 255


def test_datasets_follow_folders_and_globs_and_tell_one_files_maps_apart():
    scans("raw/a.h5", "raw/b.h5")
    expected = {"a.h5::/x/y": "a.zarr", "b.h5::/x/y": "b.zarr"}
    assert stores("raw::/x/y") == stores("raw/?.h5::/x/y") == expected
    assert stores("raw/a.h5::/1.1/mca", "raw/a.h5::/2.1/mca") == {
        "a.h5::/1.1/mca": "a_1.1_mca.zarr",
        "a.h5::/2.1/mca": "a_2.1_mca.zarr",
    }


def test_a_name_that_exists_is_no_glob():
    scans("run [1]/scan[2].h5", "run [1]/scan2.h5")
    assert list_batch(["run [1]/scan[2].h5"], "out").single
    assert set(stores("run [1]/*.h5")) == {"scan[2].h5", "scan2.h5"}


def test_row_files_make_one_map_a_folder():
    scans("raw/a/r_0.h5", "raw/a/r_1.h5", "raw/b/r_0.h5", "raw/c/other.h5")
    assert list_batch(["raw/a/r_{row}.h5"], "out").single
    assert stores("raw/*/r_{row}.h5") == {
        "a/r_{row}.h5": "a/r_rows.zarr",
        "b/r_{row}.h5": "b/r_rows.zarr",
    }


def test_what_is_not_a_map_is_named(run_cpu):
    scans("raw/scan.h5", "raw/no_extension", "raw/.snapshot/scan.h5")
    Path("raw/scan.log").write_text("beam lost")
    Path("raw/again.h5").symlink_to("scan.h5")
    Path("raw/loop").symlink_to(".")
    np.save("raw/mask.npy", np.ones((2, 3)))
    run_cpu(CUBE, COUNTS, "raw/earlier.zarr")
    workflow = as_workflow(COUNTS).with_input(mask="raw/mask.npy")
    batch = list_batch(["raw"], "out", workflow=workflow)
    assert [job.name for job in batch.jobs] == ["no_extension", "scan.h5"]
    assert batch.passed_over == {
        "hidden": [".snapshot"],
        "another name of a map in this batch": ["again.h5"],
        "a result of xrfmap": ["earlier.zarr"],
        "used by the workflow": ["mask.npy"],
        "not a map's own file": ["scan.log"],
    }


def test_damaged_and_missing_maps_become_jobs_so_that_they_fail():
    scans("raw/good.h5")
    Path("raw/empty.h5").touch()
    Path("raw/gone.nxs").symlink_to("nowhere")
    found = stores("raw", "raw/typo.h5", "raw/*.hdf")
    assert set(found) == {"good.h5", "empty.h5", "gone.nxs", "typo.h5", "*.hdf"}


def test_detector_files_are_left_to_their_master():
    scans("raw/1/xspress.h5", "raw/1/camera.h5", "raw/2/part.h5")
    with h5py.File("raw/1.nxs", "w") as file:
        data = file.create_group("entry/data")
        data.attrs.update(NX_class="NXdata", signal="data")
        data["data"] = h5py.ExternalLink("1/xspress.h5", "/data")
        file["entry/camera/frames"] = h5py.ExternalLink("1/camera.h5", "/data")
        file.attrs["default"], file["entry"].attrs["default"] = "entry", "data"
    with h5py.File("raw/2.nxs", "w") as file:
        layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
        layout[:] = h5py.VirtualSource("2/part.h5", "data", CUBE.shape)
        file.create_virtual_dataset("data", layout)
    batch = list_batch(["raw"], "out")
    assert [job.name for job in batch.jobs] == ["1.nxs", "2.nxs"]
    assert batch.passed_over == {
        "linked from a master file": ["1/camera.h5", "1/xspress.h5", "2/part.h5"]
    }
    assert "2/part.h5" in stores("raw", "raw/2/part.h5")


def test_an_index_of_scans_does_not_hide_them():
    scans("raw/a.h5", "raw/b.h5")
    with h5py.File("raw/index.h5", "w") as file:
        file["a"], file["b"] = h5py.ExternalLink("a.h5", "/"), h5py.ExternalLink("b.h5", "/")
    assert {"a.h5", "b.h5"} <= set(stores("raw"))


@given(st.integers(2, 30), st.integers(1, 9), st.randoms())
def test_shards_are_even_and_cover_the_batch_in_any_order_of_arguments(maps, count, random):
    names = [f"scan{number}.h5" for number in range(maps)]
    shards = [
        list_batch(random.sample(names, maps), "out", f"{index}/{count}").jobs
        for index in range(1, count + 1)
    ]
    assert [[job.name for job in jobs] for jobs in shards] == [
        names[i::count] for i in range(count)
    ]


@pytest.mark.parametrize("output", ["raw", "raw/results"])
def test_results_among_the_inputs_do_not_move_the_shards(output, run_cpu):
    scans(*(f"raw/{name}.h5" for name in "abcde"))
    before = stores("raw", output=output, shard="2/2")
    run_cpu("raw/a.h5", COUNTS, f"{output}/a.zarr")
    Path(output, "c.zarr/_progress").mkdir(parents=True)
    Path(output, "e.zarr").mkdir()
    assert stores("raw", output=output, shard="2/2") == before
    assert stores(*map(str, Path("raw").iterdir()), output=output, shard="2/2") == before


@pytest.mark.parametrize("shard", ["0/4", "5/4", "1/0", "-1/4", "/4", "2", "a/b"])
def test_a_bad_shard_is_refused(shard):
    with pytest.raises(InputError, match="--shard"):
        list_batch(["a.h5", "b.h5"], "out", shard)


def test_a_folder_without_maps_and_an_output_that_is_no_folder_are_refused(run_cpu):
    Path("raw").mkdir()
    Path("raw/notes.txt").write_text("none")
    with pytest.raises(InputError, match="no map in raw"):
        list_batch(["raw"], "out")
    with pytest.raises(InputError, match="not a folder"):
        list_batch(["raw"], "raw/notes.txt")
    with pytest.raises(InputError, match="result of one map"):
        list_batch(["raw"], run_cpu(CUBE, COUNTS).path)
