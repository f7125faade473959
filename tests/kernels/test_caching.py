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
