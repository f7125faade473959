"""The choice between the twin kernels."""

import importlib
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

# A numpy array on the CPU, a CuPy array on the GPU.
Array: TypeAlias = Any

_LARGEST_PINNED_BYTES = 2**24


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

    def wait(self) -> None:
        """Sleep until the current stream is done. CUDA would spin, on a core that readers need."""
        if self.name == "gpu" and not (stream := self.xp.cuda.get_current_stream()).done:
            stream.record(self.xp.cuda.Event(block=True, disable_timing=True)).synchronize()

    def to_host(self, array: Array) -> np.ndarray:
        if self.name == "cpu" or not isinstance(array, self.xp.ndarray):
            return np.asarray(array)
        # A copy that is queued behind a running kernel holds up those of other streams.
        self.wait()
        if not 0 < array.nbytes <= _LARGEST_PINNED_BYTES:
            return self.xp.asnumpy(array)
        # Other threads' copies would queue behind one into pageable memory.
        pinned = np.frombuffer(self.xp.cuda.alloc_pinned_memory(array.nbytes), np.uint8)
        return array.get(out=pinned[: array.nbytes].view(array.dtype).reshape(array.shape))


CPU = Device("cpu")
GPU = Device("gpu")
