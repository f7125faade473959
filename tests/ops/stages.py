"""Runs one op over an array in ragged blocks, as the engine does, without a cluster or a store."""

import functools
import pickle
from dataclasses import dataclass, field

import numpy as np

from xrfmap.errors import InputError
from xrfmap.fields import CUBE, IMAGE, STACK, Coordinate, Field
from xrfmap.grid import Grid, Window
from xrfmap.ops.base import Block, Resampler


@dataclass
class Input:
    data: np.ndarray
    field: Field
    valid: np.ndarray | None = None
    scalers: dict = field(default_factory=dict)
    beside: dict = field(default_factory=dict)

    def scaler(self, name):
        if name not in self.scalers:
            raise InputError(f"no per-pixel value named {name!r}")
        return self.field.image(np.float64)

    def scaler_values(self, name):
        return np.asarray(self.scalers[name], np.float64)[None]


@dataclass
class Output:
    arrays: dict
    fields: dict
    attrs: dict
    warnings: tuple

    @property
    def data(self):
        return self.arrays["data"]


def image(data, valid=None, dims=IMAGE, scalers=(), **keys):
    described = Field(dims, data.shape, data.dtype, gaps=valid is not None, **keys)
    return Input(data, described, valid, dict(scalers))


def cube(data, valid=None, **keys):
    return image(data, valid, CUBE, **keys)


def stack(data, valid=None, **keys):
    names = np.array([f"c{index}" for index in range(len(data))])
    return image(data, valid, STACK, coords={"component": Coordinate("component", names)}, **keys)


def random_values(dtype, shape, seed=0):
    """Values over the whole range of `dtype`."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def random_mask(shape, seed=0):
    return np.random.default_rng(seed).random(shape) > 0.3


def run(op, source, device, block=(4, 6)):
    stage = op.bind(source)

    class Survey:
        def statistic(self, name):
            return run(stage.statistics[name], source, device, block).arrays

    ready = pickle.loads(pickle.dumps(stage.prepare(Survey())))
    maps = {name: np.empty(f.shape, f.dtype) for name, f in ready.outputs.items() if f.is_map}
    partials = []
    for core, window in _blocks(ready, source, block):
        computed = ready.compute(_block(ready, source, device, core, window))
        computed = {name: device.to_host(array) for name, array in computed.items()}
        for name, array in maps.items():
            part, index = computed.pop(name), ready.outputs[name].index(core.shrunk(ready.shrink))
            assert (part.dtype, part.shape) == (array.dtype, array[index].shape)
            array[index] = part
        partials.append(computed)
    np.random.default_rng(0).shuffle(partials)
    summary = ready.finish(functools.reduce(ready.merge, partials))
    arrays = maps | summary.arrays
    declared = {name: (f.dtype, f.shape) for name, f in ready.outputs.items()}
    assert {name: (array.dtype, array.shape) for name, array in arrays.items()} == declared
    attrs = {**ready.outputs["data"].attrs, **summary.attrs}
    return Output(arrays, ready.outputs, attrs, ready.warnings + summary.warnings)


def _blocks(stage, source, block):
    if isinstance(stage, Resampler):
        cores = Grid(Window.covering(stage.outputs["data"].map_shape), block)
        return [(core, stage.reads(core)) for core in cores]
    shape = source.field.map_shape
    tile = tuple(-(-size // step) * step for size, step in zip(block, stage.shrink, strict=True))
    return [(core, core.grown(stage.halo, shape)) for core in Grid(Window.covering(shape), tile)]


def _block(stage, source, device, core, window):
    data = device.xp.array(source.data[source.field.index(window)], order="C")
    valid = None if source.valid is None else device.xp.array(source.valid[window.slices])
    if source.field.dims == CUBE and data.dtype.kind == "f":
        finite = device.kernels("reduce").finite_spectra(data)
        valid = finite if valid is None else valid & finite
    if device.name == "cpu":
        data.flags.writeable = False
    scalers = {
        name: device.xp.array(source.scaler_values(name)[:, *window.slices])
        for name in stage.scalers
    }
    return Block(device, data, valid, window, core, scalers=scalers)
