"""Functions for `apply` that let a test hold a job still. Channel 0 of a scan holds its row."""

import os
import signal
import threading
import time
from pathlib import Path


def gated(values, gate, from_row):
    """The sum over channels. Rows from `from_row` on wait until the file `gate` exists."""
    row = int(values[0, 0, 0])
    with Path(f"{gate}.rows").open("a") as log:
        print(row, file=log)
    deadline = time.monotonic() + 120
    while row >= from_row and not Path(gate).exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return values.sum(axis=-1)


def stepped(values, gate):
    """The sum over channels, once the test has removed this block's file or made `gate`."""
    (waiting := Path(f"{gate}.{time.time_ns()}.{threading.get_ident()}.waiting")).touch()
    deadline = time.monotonic() + 120
    while waiting.exists() and not Path(gate).exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return values.sum(axis=-1)


def failing(values, row):
    if values[0, 0, 0] == row:
        raise ValueError("<b>bad</b> pixels")
    return values.sum(axis=-1)


def deadly(values, row):
    if values[0, 0, 0] == row:
        os.kill(os.getpid(), signal.SIGKILL)
    return values.sum(axis=-1)
