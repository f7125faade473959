"""What the benchmarks share: timing, peak memory, hardware and tables."""

import contextlib
import platform
import re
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
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(map(most_resident, family)))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, str(command))
    return peak, time.perf_counter() - start


def most_resident(process: psutil.Process) -> int:
    """Linux records the peak, so that no spike is missed. getrusage would add the parent's."""
    status = Path(f"/proc/{process.pid}/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else process.memory_info().rss


def processor() -> str:
    name = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(": ")[2]
    return f"{name}, {psutil.cpu_count()} cores"


def card() -> str:
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown, for the docs."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
