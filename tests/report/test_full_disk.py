"""Files outside the store are written whole or not at all, and are on the disk when announced."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from xrfmap.api.simulation import simulate
from xrfmap.report.destination import new_files

# The limit is on the size of each file, so it is tried from nothing to a byte short of the largest.
# A process of its own shows a crash, which HDF5 would have as late as at its exit.
WRITE_UNDER_LIMITS = """
import json, resource, sys
from pathlib import Path
import xrfmap
from xrfmap.api.simulation import simulate

result, scan = xrfmap.open(sys.argv[1]), Path(sys.argv[2])
found = xrfmap.calibrate(scan, model=scan.with_suffix(".model.yaml"))
writers = {
    "nexus": lambda to: result.export(to / "a.nxs", overwrite=True),
    "tiff": lambda to: result.export(to, "tiff", steps=["elements", "cube"], overwrite=True),
    "csv": lambda to: result.export(to, "csv", overwrite=True),
    "report": lambda to: xrfmap.open(sys.argv[3]).report(to / "a.html", overwrite=True),
    "simulate": lambda to: simulate(to / "a.h5", (4, 4), 256, 100, overwrite=True),
    "gzip": lambda to: simulate(to / "a.h5", (4, 4), 256, 100, gzip=True, overwrite=True),
    "calibrate": lambda to: found.save(to / "a.yaml", overwrite=True),
}

def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

outcomes, unlimited = {}, resource.getrlimit(resource.RLIMIT_FSIZE)
for name, write in writers.items():
    write(Path(name))
    before = contents()
    largest = max(path.stat().st_size for path in Path(name).rglob("*") if path.is_file())
    steps = 1 if name in ("report", "calibrate") else 6
    limits = [largest * step // steps for step in range(steps)] + [largest - 1]
    for number, limit in enumerate(limits):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, unlimited[1]))
        try:
            write(Path(name) if number % 2 else Path("new", name))
            said = "nothing"
        except xrfmap.RunError as error:
            said = str(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        outcomes[f"{name} within {limit}"] = said, contents() == before
print(json.dumps(outcomes))
"""


def test_every_writer_names_a_full_disk_and_leaves_the_folder_as_it_was(
    everything, make_result, tmp_path_factory, tmp_path
):
    scan = tmp_path_factory.mktemp("scan") / "scan.h5"
    simulate(scan, (4, 4), 256, 10_000)
    small = make_result(scan, {"counts": {"op": "reduce", "stat": "sum", "over": "channel"}})
    command = [sys.executable, "-c", WRITE_UNDER_LIMITS, everything.path, scan, small.path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    outcomes = json.loads(done.stdout)
    assert len(outcomes) == 5 * 7 + 2 * 2
    for case, (said, is_unchanged) in outcomes.items():
        assert said.startswith("cannot write "), case
        assert said.endswith(": File too large"), case
        assert is_unchanged, case


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_reach_the_disk_before_their_names_and_the_names_before_the_end(
    tmp_path, monkeypatch
):
    paths, flushed = [tmp_path / "new/one/a", tmp_path / "new/two/b"], {}

    def note(descriptor):
        flushed[Path(f"/proc/self/fd/{descriptor}").resolve()] = [path.exists() for path in paths]

    monkeypatch.setattr(os, "fsync", note)
    with new_files(paths, overwrite=False) as temporaries:
        pass
    folders = [tmp_path, tmp_path / "new", *(path.parent for path in paths)]
    expected = {file: [False, False] for file in temporaries}
    assert flushed == expected | {folder: [True, True] for folder in folders}


def test_a_disk_that_fails_only_when_flushed_keeps_the_earlier_file(
    cli, everything, tmp_path, monkeypatch
):
    def over_quota(_):
        raise OSError(122, "fsync failed")

    (tmp_path / "a.nxs").write_text("earlier")
    monkeypatch.setattr(os, "fsync", over_quota)
    status, _, error = cli("export", everything.path, "-o", tmp_path / "a.nxs", "--overwrite")
    assert (status, error) == (1, f"Error: cannot write {tmp_path}/a.nxs: {os.strerror(122)}\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
