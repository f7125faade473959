"""What `xrfmap export` and `xrfmap report` do to the files that are already there."""

import shutil

import numpy as np
import pytest

from xrfmap import RunError, ops
from xrfmap.report.destination import new_file

COMMANDS = {
    "out/map/map.tif": ["export", "--format", "tiff", "-o", "out"],
    "out/map.csv": ["export", "--format", "CSV", "-o", "out"],
    "out/a.nxs": ["export", "-o", "out/a.nxs"],
    "out/a.html": ["report", "-o", "out/a.html"],
}


@pytest.fixture(scope="module")
def result(make_result, tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "scan.npy"
    np.save(source, np.arange(24, dtype=np.uint8).reshape(4, 6))
    return make_result(source, {"first": ops.Flip("x"), "map": ops.Median(1)}, block=(2, 3))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_file_is_replaced_only_when_asked_and_others_stay(cli, result, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True)
    for file in (name, "out/notes.txt"):
        (tmp_path / file).write_text("mine")
    before = contents(tmp_path)
    status, _, error = cli(*COMMANDS[name], result.path)
    assert (status, contents(tmp_path)) == (2, before)
    assert f"{name} exists" in error
    assert cli(*COMMANDS[name], result.path, "--overwrite")[0] == 0
    assert (tmp_path / name).read_bytes() != b"mine"
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_damaged_store_is_named_and_leaves_nothing_behind(cli, result, tmp_path, name):
    shutil.copytree(result.path, "damaged.zarr")
    (tmp_path / "damaged.zarr/map/data/c.1.1").write_bytes(b"not a chunk")
    before = contents(tmp_path)
    status, _, error = cli(*COMMANDS[name], "damaged.zarr")
    assert (status, contents(tmp_path)) == (1, before)
    assert "damaged.zarr is damaged: map/data/c.1.1" in error


def test_the_scan_and_the_store_are_never_written(cli, result):
    scan = result.attrs["source"]["files"][0]["path"]
    for command in (["report"], ["export", "--format", "nexus"]):
        for output in (scan, result.path / "zarr.json"):
            status, _, error = cli(*command, result.path, "-o", output, "--overwrite")
            assert status == 2
            assert "would overwrite" in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "-o", "out"], "choose a format for out: tiff, csv, nexus"),
        (["export", "-o", "out", "--format", "tifff"], "did you mean 'tiff'"),
        (["export", "-o", "a.csv", "--steps", "mpa"], "did you mean 'map'"),
        (["export", "-o", ".", "--format", "nexus"], "it is a folder"),
        (["export", "-o", "file", "--format", "tiff"], "file is not a folder"),
        (["report", "-o", "file/a.html"], "file is not a folder"),
        (["report", "-o", ""], "name is empty"),
        (["report", "-o", "a\0.html"], "NUL"),
        (["report", "-o", "a" * 300], "too long"),
        (["report", "-o", "a.html", "--rgb", "a,b"], "no maps with components"),
    ],
)
def test_refusals_name_the_cause(cli, result, tmp_path, arguments, message):
    (tmp_path / "file").touch()
    status, _, error = cli(*arguments, result.path)
    assert (status, list(contents(tmp_path))) == (2, [tmp_path / "file"])
    assert message in error


def test_a_full_disk_keeps_the_earlier_file(tmp_path):
    def fill_the_disk():
        with new_file(tmp_path / "a", overwrite=True) as temporary:
            temporary.write_text("half")
            raise OSError(28, "write failed")

    (tmp_path / "a").write_text("earlier")
    with pytest.raises(RunError, match="No space left"):
        fill_the_disk()
    assert contents(tmp_path) == {tmp_path / "a": b"earlier"}


def test_the_report_goes_beside_the_store_by_default(cli, result, tmp_path):
    shutil.copytree(result.path, "scan 1.5.zarr")
    assert cli("report", "scan 1.5.zarr/")[0] == 0
    assert "scan.npy" in (tmp_path / "scan 1.5.html").read_text("utf-8")
