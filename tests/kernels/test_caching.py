import os
import subprocess
import sys

CALLEE = "import numba\n@numba.njit\ndef inner():\n    return {}\n"
CALLER = """\
from pathlib import Path
from callee import inner
from xrfmap.kernels.caching import cached_with

@cached_with([Path("callee.py")])
def outer():
    return inner()

print(outer(), sum(outer.stats.cache_hits.values()))
"""


def test_the_cache_holds_until_a_called_module_changes(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    printed = []
    for value in (1, 1, 22):
        (tmp_path / "callee.py").write_text(CALLEE.format(value))
        output = subprocess.check_output([sys.executable, "caller.py"], cwd=tmp_path, text=True)
        printed.append(output.strip())
    assert printed == ["1 0", "1 1", "22 0"]


def test_without_a_folder_for_the_cache_the_error_names_the_setting(tmp_path):
    (tmp_path / "caller.py").write_text(CALLER)
    (tmp_path / "callee.py").write_text(CALLEE.format(1))
    # Not even root can make a folder where a file is.
    (blocked := tmp_path / "__pycache__").touch()
    homeless = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))

    def call(**keys):
        options = {"cwd": tmp_path, "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "caller.py"], env=os.environ | keys, **options)

    assert "set NUMBA_CACHE_DIR" in call(**homeless).stderr.splitlines()[-1]
    assert call(**homeless | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}).stdout == "1 0\n"
