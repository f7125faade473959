import os
from pathlib import Path

import pytest
from hypothesis import settings

from xrfmap.kernels.device import CPU, GPU

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


@pytest.fixture(scope="session", params=[CPU, GPU], ids=["cpu", "gpu"])
def device(request):
    if request.param is GPU and not has_gpu():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("XRFMAP_TEST_DATA")
    if not folder:
        pytest.skip("XRFMAP_TEST_DATA is not set")
    return Path(folder).resolve()
