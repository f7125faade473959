"""Read seeded mutations of .mda files under a cap on memory: FOLDER COUNT FILE..."""

import contextlib
import resource
import sys
import warnings
from pathlib import Path

import numpy as np

from xrfmap.errors import InputError, RunError
from xrfmap.formats import mda
from xrfmap.formats.options import ReadOptions
from xrfmap.grid import Window
from xrfmap.sources.files import ScanSource
from xrfmap.sources.opening import looks_like_input


def mutated(content, rng):
    words = np.frombuffer(content, ">u4").copy()
    for _ in range(rng.integers(1, 4)):
        at = int(len(words) * rng.random() ** 3)
        choices = (0, 1, 2, 2**31, 2**32 - 1, rng.integers(len(content)), rng.choice(words))
        words[at] = choices[rng.integers(len(choices))]
    return words.tobytes()[: rng.integers(len(content)) if rng.random() < 0.1 else None]


def read(path):
    looks_like_input(path)
    source = ScanSource(mda.find_scalers(path, ReadOptions()), ReadOptions())
    for each in (source, *map(source.scaler, source.scaler_roles())):
        window = Window.covering(each.field.map_shape)
        each.read(window, np.empty(each.buffer_shape(window), each.field.dtype))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
    warnings.simplefilter("ignore")
    folder, count, *files = sys.argv[1:]
    path, rng = Path(folder, "mutated.mda"), np.random.default_rng(0)
    for index in range(int(count)):
        path.write_bytes(mutated(Path(files[index % len(files)]).read_bytes(), rng))
        with contextlib.suppress(InputError, RunError):
            read(path)
