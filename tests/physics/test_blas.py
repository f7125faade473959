import subprocess
import sys

# In a process of its own, as the suite's clusters hold the limit.
OVERLAPPING = """
import numpy, threadpoolctl
from xrfmap.physics.blas import one_blas_thread

def show():
    print(*{library["num_threads"] for library in threadpoolctl.threadpool_info()})

threadpoolctl.threadpool_limits(2)
first, second = one_blas_thread(), one_blas_thread()
first.__enter__(), second.__enter__(), show()
first.__exit__(None, None, None), show()
second.__exit__(None, None, None), show()
"""


def test_the_callers_setting_returns_when_the_last_of_overlapping_uses_ends():
    shown = subprocess.check_output([sys.executable, "-c", OVERLAPPING], text=True)
    assert shown.split() == ["1", "1", "2"]
