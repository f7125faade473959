"""How often the search for elements is wrong each way, on random samples with known truth.

    python benchmarks/search_rates.py [SAMPLES [PROCESSES]]

The search is told the beam, and for half of the samples a rough calibration.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import random_spectra
from measuring import print_table

from xrfmap.errors import InputError
from xrfmap.fields import Calibration
from xrfmap.physics.blas import one_blas_thread
from xrfmap.physics.calibration.procedure import calibrate
from xrfmap.physics.model import Model


@dataclass(frozen=True)
class Outcome:
    """`significance` is that of each element which is there. A refusal lists nothing."""

    significance: dict[str, float]
    listed: set[str]
    tube: bool
    right_gain: bool
    seconds: float


def search(seed: int) -> Outcome:
    sample = random_spectra.sample(seed)
    stated, start = sample.stated and Calibration(*sample.stated), time.process_time()
    try:
        with one_blas_thread():
            found = calibrate(sample.spectrum, Model(lines=(), **sample.beam), calibration=stated)
        lines, gain = found.model.lines, found.design.calibration.gain
    except InputError:
        lines, gain = (), 0.0
    return Outcome(
        sample.significance,
        {name.partition("_")[0] for name in lines},
        "tube" in sample.beam,
        abs(gain / sample.gain - 1) < 0.01,
        time.process_time() - start,
    )


def _share(cases: list[bool]) -> str:
    return f"{np.mean(cases):.1%} ({sum(cases)} of {len(cases)})" if cases else "none"


def _row(title: str, outcomes: list[Outcome]) -> list[object]:
    def missed(least: float) -> list[bool]:
        return [
            symbol not in one.listed
            for one in outcomes
            for symbol, sigmas in one.significance.items()
            if sigmas >= least
        ]

    absent = [symbol not in one.significance for one in outcomes for symbol in one.listed]
    wrong = sum(not one.right_gain for one in outcomes)
    return [title, len(outcomes), _share(absent), _share(missed(10)), _share(missed(30)), wrong]


def table(samples: int, processes: int) -> None:
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        outcomes = list(pool.map(search, range(samples)))
    header = ["Samples", "Number", "Listed but absent", "Missed, of 10 σ or more"]
    print_table(
        [*header, "Missed, of 30 σ or more", "Wrong gain"],
        [
            _row("All", outcomes),
            _row("One energy", [one for one in outcomes if not one.tube]),
            _row("Tube", [one for one in outcomes if one.tube]),
            _row("Those whose gain was found", [one for one in outcomes if one.right_gain]),
        ],
    )
    print(f"\nThe median search took {np.median([one.seconds for one in outcomes]):.1f} s.")


if __name__ == "__main__":
    given = [int(word) for word in sys.argv[1:]]
    table(*given, *[200, 1][len(given) :])
