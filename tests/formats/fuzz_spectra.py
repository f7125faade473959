"""Read mutated spectra and masks under a cap on memory and time: each gives values or a refusal.

python -m tests.formats.fuzz_spectra FOLDER ROUNDS [FILE...]
"""

import contextlib
import random
import resource
import signal
import sys
import warnings
from pathlib import Path

import numpy as np

from tests.formats.spectrum_files import ABSORPTION, FORMATS
from xrfmap.errors import InputError
from xrfmap.formats import masks, spectra, xdi
from xrfmap.formats.options import ReadOptions

TABLES = (
    "keV;counts\n" + "".join(f"{i / 100:.2f};{990 + i:,}\n" for i in range(30)),
    "channel energy det1 det2\n" + "".join(f"{i} {10 * i} {i % 3} 7\n" for i in range(30)),
    "counts\n5\n3\n8\n",
)
MASKS = ("1,0,1\n0,0,1\n" * 9, "0,5;0;1\n0;0,0;1", "# a\n255\t0\tTRUE\n0\t0\t1", '"1" 0\n1e0 0')
PIECES = (
    *"\n\t ,;.-\"'#\\:$<>@0", "1e99", "1e-999", "1e999", "nan", "-1", "9" * 30, "9" * 5000,
    " " * 5000, "\n" * 5000, "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "angle deg",
)  # fmt: skip


def mutated(text: str, rng: random.Random) -> str:
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(text), rng.choice([1500, len(text)])) + 1)
        piece = rng.choice([rng.choice(PIECES), "", text[max(at - 40, 0) : at]])
        text = text[:at] + piece + text[at + rng.choice([0, 1, 1, 3, 20, rng.randrange(9**5)]) :]
    return text


def main(folder: str, rounds: str, *files: str) -> None:
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    texts = [*FORMATS.values(), *TABLES, ABSORPTION]
    texts += [Path(file).read_text("latin-1") for file in files]
    path, rng = Path(folder, "mutated.txt"), random.Random(0)
    for _ in range(int(rounds)):
        path.write_text(mutated(rng.choice(texts), rng), "utf-8")
        signal.setitimer(signal.ITIMER_VIRTUAL, 10)
        with contextlib.suppress(InputError):
            try:
                for array in spectra.find_scan(path, ReadOptions()).arrays:
                    assert np.isfinite(array.take(tuple(slice(0, n) for n in array.shape))).all()
            except xdi.AbsorptionFile:
                assert np.isfinite(xdi.read_absorption(path).energies).all()
        path.write_text(mutated(rng.choice(MASKS), rng), "utf-8")
        with contextlib.suppress(InputError):
            assert masks.read_mask(path).ndim == 2


if __name__ == "__main__":
    main(*sys.argv[1:])
