"""A store with one object lost, cut, zeroed or flipped gives right values, an error or a repair."""

import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zarr
from numcodecs import Zstd

import xrfmap
from tests.engine.probes import Probe, calls, contents
from xrfmap import InputError, RunError, XrfmapError, ops
from xrfmap.store.chunks import is_intact

CUBE = np.random.default_rng(0).integers(0, 50, (6, 4, 16), dtype=np.uint16)
HARMS = ("lose", "cut", "zero", "flip")


def steps_in(folder):
    return {
        "counts": Probe(folder=str(folder), from_row=4),
        "spectrum": ops.Reduce("sum", over="pixels"),
        "flipped": ops.Flip("x", input="counts"),
    }


def assert_right(result):
    np.testing.assert_array_equal(result["counts"], CUBE.sum(axis=2))
    np.testing.assert_array_equal(result["spectrum"], CUBE.sum(axis=(0, 1)))
    np.testing.assert_array_equal(result["flipped"], CUBE.sum(axis=2)[:, ::-1])


def damage(path, harm, rng):
    content = bytearray(path.read_bytes())
    if harm == "lose" or not content:
        return path.unlink()
    at = rng.integers(len(content))
    if harm == "flip":
        content[at] ^= 1 << rng.integers(8)
    path.write_bytes({"cut": content[:at], "zero": bytes(len(content)), "flip": content}[harm])
    return None


def damaged_copies(store, count, seed):
    """Each file is harmed in turn."""
    rng, names = np.random.default_rng(seed), sorted(contents(store))
    for turn in range(count):
        copy, name = store.with_name("copy.zarr"), names[turn % len(names)]
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(store, copy)
        damage(copy / name, HARMS[min(rng.integers(6), 3)], rng)
        yield copy, name


def everything(result):
    return {step: result.dataset(step).load() for step in result}


@pytest.fixture
def finished(run_cpu, tmp_path):
    return run_cpu(CUBE, steps_in(tmp_path), tmp_path / "out.zarr", block=(2, 4))


def test_a_damaged_result_never_reads_wrong_and_verify_knows(finished):
    expected, noticed = everything(finished), 0
    for copy, name in damaged_copies(finished.path, 100, seed=1):
        try:
            found = everything(xrfmap.open(copy))
        except XrfmapError as error:
            assert str(copy) in str(error)  # noqa: PT017
            noticed += 1
            try:
                assert xrfmap.verify(copy), name
            except InputError:
                assert name == "zarr.json"
        else:
            assert found.keys() == expected.keys()
            assert all(found[step].identical(expected[step]) for step in expected), name
    assert noticed > 85


def test_running_again_repairs_a_result(finished, run_cpu, tmp_path):
    whole = contents(finished.path)
    for copy, name in damaged_copies(finished.path, len(whole), seed=2):
        if name == "zarr.json":
            continue
        assert_right(run_cpu(CUBE, steps_in(tmp_path), copy, block=(2, 4)))
        assert xrfmap.verify(copy) == []


@pytest.mark.parametrize("harm", ["lose", "cut", "zero"])
def test_a_result_without_its_record_needs_overwrite(finished, run_cpu, tmp_path, harm):
    damage(finished.path / "zarr.json", harm, np.random.default_rng(0))
    for call in (xrfmap.open, lambda path: run_cpu(CUBE, steps_in(tmp_path), path)):
        with pytest.raises(InputError, match=r"has lost its record.*--overwrite"):
            call(finished.path)
    assert_right(run_cpu(CUBE, steps_in(tmp_path), finished.path, overwrite=True))


def test_a_resumed_job_redoes_what_is_damaged_and_no_more(run_cpu, tmp_path):
    store, steps = tmp_path / "out.zarr", steps_in(tmp_path)
    whole = contents(run_cpu(CUBE, steps, block=(2, 4)).path)
    (tmp_path / "fail").touch()
    with pytest.raises(RunError):
        run_cpu(CUBE, steps, store, block=(2, 4))
    (tmp_path / "fail").unlink()
    lacking = 3 - len(list(store.glob("_progress/0/[0-9]")))
    for copy, name in damaged_copies(store, 2 * len(contents(store)), seed=3):
        calls(tmp_path)
        try:
            result = run_cpu(CUBE, steps, copy, block=(2, 4))
        except InputError:
            # A flip in its format or version makes it another release's.
            assert name == "zarr.json"
            continue
        assert contents(result.path) == whole, name
        assert name.endswith("blocks.json") or len(calls(tmp_path)) <= lacking + 1


def test_no_flipped_bit_of_a_chunk_changes_its_values_unnoticed():
    for values in (np.arange(40, dtype="u4") // 7, np.random.default_rng(0).random(9)):
        whole = Zstd(1, checksum=True).encode(values)
        for bit in range(8 * len(whole)):
            content = bytearray(whole)
            content[bit // 8] ^= 1 << bit % 8
            assert not is_intact(bytes(content)) or Zstd().decode(content) == values.tobytes()
        assert not any(is_intact(whole[:length]) for length in range(len(whole)))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_what_users_add_with_zarr_is_no_damage(finished):
    root = zarr.open_group(finished.path, use_consolidated=False)
    root["counts"].attrs["sample"] = root.attrs["sample"] = "granite"
    keys = {"chunks": (1, 2), "shards": (3, 4), "dimension_names": ("y", "x")}
    root["counts"].create_array("mine", data=CUBE[..., 0], **keys)
    assert xrfmap.verify(finished.path) == []
    assert_right(xrfmap.open(finished.path))
    zarr.consolidate_metadata(finished.path)
    np.testing.assert_array_equal(xrfmap.open(finished.path)["counts/mine"][1:2], CUBE[1:2, :, 0])
    assert xrfmap.verify(finished.path) == []
    assert_right(xrfmap.open(finished.path))


def test_the_command_names_the_damage(finished, cli, tmp_path):
    assert cli("verify", finished.path)[:2] == (0, f"{finished.path} is intact\n")
    (finished.path / "counts/data/c.1.0").unlink()
    status, out, _ = cli("verify", finished.path)
    assert (status, "counts/data/c.1.0 is missing or damaged" in out) == (1, True)
    for command in (["report"], ["export", "--format", "tiff"]):
        status, _, err = cli(*command, finished.path, "-o", tmp_path / command[0])
        assert (status, "counts/data/c.1.0" in err) == (1, True)
    assert cli("verify", tmp_path / "absent.zarr")[0] == 2


def test_a_store_of_the_first_release_is_intact_until_it_is_damaged(tmp_path):
    zipfile.ZipFile(Path(__file__).parents[1] / "compatibility/format1.zip").extractall(tmp_path)
    (store,) = tmp_path.rglob("*.zarr")
    assert xrfmap.verify(store) == []
    (chunk := next(store.glob("*/data/c.*"))).unlink()
    assert xrfmap.verify(store) == [f"{chunk.relative_to(store)} is missing or damaged"]


@pytest.mark.parametrize("overwrite", [False, True])
def test_everything_is_flushed_before_a_job_is_done(run_cpu, tmp_path, monkeypatch, overwrite):
    store, flushed, fsync = tmp_path / "out.zarr", set(), os.fsync
    if overwrite:
        run_cpu(CUBE, {"old": ops.Flip("x")}, store)

    def noted(descriptor):
        status = os.fstat(descriptor)
        flushed.add((status.st_ino, status.st_size))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noted)
    run_cpu(CUBE, steps_in(tmp_path), store, block=(2, 4), overwrite=overwrite)
    inodes = {inode for inode, _ in flushed}
    for path in (tmp_path, store, *store.rglob("*")):
        status = path.stat()
        assert (
            status.st_ino in inodes if path.is_dir() else (status.st_ino, status.st_size) in flushed
        )


def test_opening_a_zarr_scan_does_not_walk_the_folders_around_it(tmp_path, monkeypatch):
    zarr.create_array(tmp_path / "scan.zarr", data=CUBE)
    (tmp_path / "other/visit").mkdir(parents=True)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    np.testing.assert_array_equal(xrfmap.open_scan(tmp_path / "scan.zarr").to_xarray(), CUBE)
    assert str(tmp_path / "other") not in listed


def test_a_half_copied_result_with_other_files_is_known_as_one(finished, run_cpu, tmp_path):
    store = finished.path
    for name in ("zarr.json", "flipped/data/zarr.json", "counts/data/c.1.0"):
        (store / name).unlink()
    for name in (".DS_Store", "notes.txt"):
        (store / name).write_text("mine")
    assert xrfmap.verify(store) == ["zarr.json is missing or damaged"]
    with pytest.raises(InputError, match="has lost its record"):
        xrfmap.open_scan(store / "counts")
    run_cpu(CUBE, {"flipped": ops.Flip("x")}, store, overwrite=True)
    assert {p.name for p in store.iterdir()} == {".DS_Store", "notes.txt", "flipped", "zarr.json"}


def test_a_folder_with_a_copy_of_one_step_is_no_result(finished, run_cpu, tmp_path):
    step = shutil.copytree(finished.path / "counts", tmp_path / "paper/counts")
    (step.parent / "draft.tex").touch()
    np.testing.assert_array_equal(xrfmap.open_scan(step).to_xarray(), CUBE.sum(axis=2))
    with pytest.raises(InputError, match="never replaced"):
        run_cpu(CUBE, steps_in(tmp_path), step.parent, overwrite=True)


def test_a_corrupt_result_as_an_input_says_how_to_repair_it(finished, run_cpu):
    (finished.path / "counts/data/c.1.0").write_bytes(b"corrupt")
    with pytest.raises(RunError, match="run that result's job again"):
        run_cpu(f"{finished.path}::/counts", {"flipped": ops.Flip("x")})


def test_showing_a_damaged_result_names_the_damage(run_cpu):
    result = run_cpu(CUBE, {"counts": ops.Reduce("sum", over="channel")}, pixel_size="1 um")
    (result.path / "counts/x/c.0").unlink()
    assert "counts/x/c.0 is missing" in repr(result)
    assert result._repr_html_() is None


def test_an_output_that_links_to_nothing_is_refused(run_cpu, tmp_path):
    (tmp_path / "scratch").symlink_to(tmp_path / "unmounted")
    for output in ("scratch", "scratch/out.zarr"):
        with pytest.raises(InputError, match="unmounted, which is missing"):
            run_cpu(CUBE, steps_in(tmp_path), tmp_path / output)
