import re
import textwrap

import numpy as np
from numpy.testing import assert_array_equal

from xrfmap import ops
from xrfmap.ops import base


def test_the_step_that_the_docstring_shows_runs(run_cpu):
    names = {"__name__": "example"}
    exec(textwrap.dedent(re.search(r"::\n(.*?)\n(?=\S)", base.__doc__, re.DOTALL)[1]), names)
    counts = np.arange(35, dtype=np.uint16).reshape(5, 7)
    keep = counts % 3 > 0
    result = run_cpu(counts, {"scaled": names["Scale"](2.5)}, mask=keep, block=(2, 4))
    assert_array_equal(result["scaled"], np.where(keep, 2.5 * counts, np.nan))
    cube = np.random.default_rng(0).poisson(9, (5, 7, 16))
    steps = {"fit": ops.Fit(basis={"a": np.ones(16)}, background=False)}
    result = run_cpu(cube, steps | {"scaled": names["Scale"](-2, input="fit")}, block=(2, 4))
    assert_array_equal(result["scaled/sigma"], 2 * result["fit/sigma"])
    assert_array_equal(result["scaled/flags"], result["fit/flags"])
