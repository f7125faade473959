import pytest

import xrfmap
from xrfmap.cli import demo


@pytest.fixture(autouse=True)
def small_demo(monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "_SHAPE", (12, 18))
    monkeypatch.chdir(tmp_path)


def test_the_demo_ends_with_a_report_of_a_good_fit_and_can_be_repeated(cli, tmp_path):
    for _ in range(2):
        status, output, error = cli("demo", "-o", "my demo", "--device", "cpu")
        assert (status, output) == (0, f"Open {(tmp_path / 'my demo/report.html').as_uri()}\n")
    assert "$ xrfmap report 'my demo/result.zarr' -o 'my demo/report.html'" in error
    assert xrfmap.open("my demo/result.zarr").attrs["warnings"] == []
    page = (tmp_path / "my demo/report.html").read_text("utf-8")
    assert "The model matches the sum spectrum." in page
    assert "RGB composite" in page


@pytest.mark.parametrize("name", ["scan.h5", "scan.model.yaml", "workflow.yaml", "report.html"])
def test_the_demo_replaces_no_file_of_the_user(cli, tmp_path, name):
    (tmp_path / name).write_text("mine")
    status, _, error = cli("demo", "-o", ".")
    assert status == 2
    assert f"{name} is not the demo's own" in error
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
