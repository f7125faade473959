"""The readers' loops, with a stand-in for CUDA that copies as late as it may."""

import ctypes
import io
import os
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from xrfmap.readers.native.calls import address_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
READERS, SLOTS, MB = 3, 3, 2**20
CONTENT = np.random.default_rng(0).integers(0, 256, 16 * MB, np.uint8)


class LateDriver:
    def __init__(self):
        self.queued, self.recorded, self.failure = defaultdict(list), {}, 0
        calls = [
            (lambda _: 0, 1),
            (lambda _: 0, 1),
            (self.wait, 1),
            (self.record, 2),
            (self.send, 4),
        ]
        self._held = [ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * n)(f) for f, n in calls]

    def addresses(self):
        return tuple(map(address_of, self._held))

    def send(self, target, source, size, stream):
        self.queued[stream].append((target, source, size))
        return self.failure

    def record(self, event, stream):
        self.recorded[event] = self.queued.pop(stream)
        return 0

    def wait(self, event):
        for copy in self.recorded.pop(event, []):
            ctypes.memmove(*copy)
        return 0


@pytest.fixture
def driver():
    return LateDriver()


@pytest.fixture
def slot_bytes():
    return 64


@pytest.fixture
def path(tmp_path):
    CONTENT.tofile(tmp_path / "bytes")
    return tmp_path / "bytes"


@pytest.fixture
def fetch(driver, path, slot_bytes, monkeypatch):
    from xrfmap.readers.native import upload_threads

    monkeypatch.setattr(upload_threads, "_driver", driver.addresses)
    monkeypatch.setattr(upload_threads, "_functions", upload_threads._functions.__wrapped__)
    memory = np.empty((READERS * SLOTS, slot_bytes), np.uint8)
    slots = np.array([(slot.ctypes.data, event) for event, slot in enumerate(memory)])
    waiting, queue = os.pipe()
    readers = [
        upload_threads.reader(waiting, 0, stream, ring, slot_bytes)
        for stream, ring in enumerate(np.split(slots, READERS))
    ]

    def fetch(offsets, sizes, share_bytes):
        target = np.zeros(sum(sizes), np.uint8)
        runs = (np.array(offsets), np.array(sizes))
        with io.FileIO(path) as file:
            status = upload_threads.request(queue, 0, file, *runs, share_bytes, target.ctypes.data)
        return status, target

    yield fetch
    os.close(queue)
    for reader in readers:
        reader.join()
    os.close(waiting)


@pytest.mark.parametrize("slot_bytes", [64, MB // 2])
def test_many_threads_get_their_runs(fetch, slot_bytes):
    def check(seed):
        rng = np.random.default_rng(seed)
        offsets = rng.integers(0, len(CONTENT) - 5 * slot_bytes, seed + 1)
        sizes = rng.integers(1, 5 * slot_bytes, seed + 1)
        status, target = fetch(offsets, sizes, int(rng.integers(1, 16 * slot_bytes)))
        assert status == 0
        runs = [
            CONTENT[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)
        ]
        assert_array_equal(target, np.concatenate(runs))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(40)))


def test_a_failure_is_reported_and_the_readers_go_on(fetch, driver):
    assert fetch([0, len(CONTENT) - 10], [500, 20], 128)[0] == -1
    driver.failure = 700
    assert fetch([0], [500], 128)[0] == 700
    driver.failure = 0
    status, target = fetch([10], [500], 128)
    assert status == 0
    assert_array_equal(target, CONTENT[10:510])
