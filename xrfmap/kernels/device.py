"""The choice between the twin kernels."""

import importlib
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

# A numpy array on the CPU, a CuPy array on the GPU.
Array: TypeAlias = Any


@dataclass(frozen=True)
class Device:
    """Where arrays live and kernels run."""

    name: Literal["cpu", "gpu"]

    @property
    def xp(self) -> Any:
        """numpy or cupy."""
        return importlib.import_module("cupy") if self.name == "gpu" else np

    def kernels(self, topic: str) -> Any:
        """This device's module of that name, such as `kernels.cpu.median` for "median"."""
        return importlib.import_module(f"xrfmap.kernels.{self.name}.{topic}")

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array) if self.name == "cpu" else self.xp.asnumpy(array)


CPU = Device("cpu")
GPU = Device("gpu")
