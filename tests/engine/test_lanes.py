"""The lanes that the routes to the card share, with the CPU standing in for the card."""

import dataclasses
import threading
import time

import numpy as np

import xrfmap
from xrfmap import ops
from xrfmap.engine import driver, lanes
from xrfmap.engine.cluster import connected
from xrfmap.engine.loading import DevicePiece


def test_many_blocks_and_threads_pass_through_the_few_lanes(tmp_path, monkeypatch):
    cube = np.random.default_rng(0).integers(0, 9, (80, 4, 16), np.uint16)
    np.save(tmp_path / "scan.npy", cube)
    tile_passes, block_for = driver.tile_passes, DevicePiece.block_for
    busy, seen, lock = set(), [], threading.Lock()

    def streamed(*arguments):
        return [dataclasses.replace(each, route="streamed") for each in tile_passes(*arguments)]

    def slowly(piece, step):
        with lock:
            assert piece.lane not in busy
            busy.add(piece.lane)
            seen.append(len(busy))
        time.sleep(0.03)
        with lock:
            busy.remove(piece.lane)
        return block_for(piece, step)

    shared = lanes._unused_lanes(count := lanes._SHARED_LANES["gpu"])
    monkeypatch.setitem(lanes._shared, "cpu", shared)
    monkeypatch.setattr(driver, "tile_passes", streamed)
    monkeypatch.setattr(DevicePiece, "block_for", slowly)
    with connected(device="cpu", workers=16) as (client, _):
        keys = {"client": client, "device": "cpu", "block": (1, 4), "progress": False}
        steps = {"counts": ops.Reduce("sum", over="channel")}
        result = xrfmap.run(tmp_path / "scan.npy", steps, tmp_path / "out.zarr", **keys)
    np.testing.assert_array_equal(result["counts"], cube.sum(axis=2))
    assert 1 < max(seen) <= lanes.pieces_at_once("streamed", 16) < 16
    assert shared.qsize() == count
