"""The lanes that the routes to the card share, with the CPU standing in for the card."""

import dataclasses
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xrfmap
from xrfmap import ops
from xrfmap.engine import driver, task, workspaces
from xrfmap.engine.cluster import connected
from xrfmap.engine.pieces import DevicePiece
from xrfmap.kernels.device import CPU


@pytest.mark.parametrize("count", [workspaces.GPU_PIECES_AT_ONCE, workspaces.DOUBLE_PIECES_AT_ONCE])
def test_many_blocks_and_threads_pass_through_the_few_lanes(tmp_path, monkeypatch, count):
    cube = np.random.default_rng(0).integers(0, 9, (80, 4, 16), np.uint16)
    np.save(tmp_path / "scan.npy", cube)
    tile_passes, piece_for = driver.tile_passes, DevicePiece.piece_for
    busy, seen, lock = set(), [], threading.Lock()

    def streamed(*arguments):
        keys = {"route": "streamed", "shared_lanes": count}
        return [dataclasses.replace(each, **keys) for each in tile_passes(*arguments)]

    def slowly(piece, step):
        with lock:
            assert piece.lane not in busy
            busy.add(piece.lane)
            seen.append(len(busy))
        time.sleep(0.03)
        with lock:
            busy.remove(piece.lane)
        return piece_for(piece, step)

    def slow_disk(writes):
        writing.append(None)
        most_writing.append(len(writing))
        time.sleep(0.1)
        write_all(writes)
        writing.pop()

    writing, most_writing, write_all = [], [], task.write_all
    monkeypatch.setattr(task, "write_all", slow_disk)
    monkeypatch.setitem(workspaces._spare, "cpu", spare := [])
    monkeypatch.setattr(driver, "tile_passes", streamed)
    monkeypatch.setattr(DevicePiece, "block_for", slowly)
    with connected(device="cpu", workers=16) as (client, _):
        keys = {"client": client, "device": "cpu", "block": (1, 4), "progress": False}
        steps = {"counts": ops.Reduce("sum", over="channel")}
        result = xrfmap.run(tmp_path / "scan.npy", steps, tmp_path / "out.zarr", **keys)
    np.testing.assert_array_equal(result["counts"], cube.sum(axis=2))
    assert 1 < max(seen) <= len(spare) <= count < 16
    assert max(most_writing) <= count + workspaces.BLOCKS_BEING_WRITTEN


def test_jobs_with_single_and_double_pieces_share_the_room():
    held, most = [], []

    def work(count):
        with workspaces.workspace_for_piece(CPU, count):
            held.append(1 / count)
            most.append(sum(held))
            time.sleep(0.01)
            held.remove(1 / count)

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, [workspaces.GPU_PIECES_AT_ONCE, workspaces.DOUBLE_PIECES_AT_ONCE] * 40))
    assert 0.5 < max(most) <= 1
