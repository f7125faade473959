import numpy as np
import pytest

from xrfmap.api.progress_bar import suggest_the_cpu
from xrfmap.engine.capacity import Capacity
from xrfmap.fields import CUBE, Field
from xrfmap.kernels.device import CPU, GPU


@pytest.mark.parametrize(
    ("chosen", "rows", "hinted"),
    [(GPU, 31, True), (GPU, 3100, False), (CPU, 31, False)],
    ids=["small", "large", "no card"],
)
def test_the_cpu_is_suggested_only_for_a_small_map_on_a_card(capsys, chosen, rows, hinted):
    suggest_the_cpu(Field(CUBE, (rows, 31, 4096), np.dtype("u4")), Capacity(chosen, 1, 2, 2**30))
    assert ("--device cpu" in capsys.readouterr().err) == hinted
