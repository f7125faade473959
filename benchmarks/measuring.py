"""What the benchmarks share: timing, peak memory, hardware and tables."""

import contextlib
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil


def median_seconds(action: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_memory(command: Sequence[object]) -> tuple[int, float]:
    """Run a command: the peak resident bytes of it and its children together, and its seconds."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen([str(word) for word in command])
    while True:
        pid, status, usage = os.wait4(process.pid, os.WNOHANG)
        if pid:
            break
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.02)
    if code := os.waitstatus_to_exitcode(status):
        raise subprocess.CalledProcessError(code, str(command))
    # Sampling can miss a spike; the kernel's own record covers the largest single process.
    recorded = usage.ru_maxrss * (1 if platform.system() == "Darwin" else 1024)
    return max(peak, recorded), time.perf_counter() - start


def processor() -> str:
    name = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return f"{name}, {psutil.cpu_count()} cores"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown, for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
