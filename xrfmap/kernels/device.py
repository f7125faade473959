"""The device, CPU or GPU, that a job's arrays and kernels use."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

# A numpy array on the CPU, a CuPy array on the GPU.
Array: TypeAlias = Any

_LARGEST_PINNED_BYTES = 2**25
_imported = functools.cache(importlib.import_module)


@dataclass(frozen=True)
class Device:
    """Where arrays live and kernels run."""

    name: Literal["cpu", "gpu"]

    @property
    def xp(self) -> Any:
        """The device's array module: numpy or cupy."""
        return _imported("cupy") if self.name == "gpu" else np

    def kernels(self, topic: str) -> Any:
        """This device's module of that name, such as `kernels.cpu.median` for "median"."""
        return _imported(f"xrfmap.kernels.{self.name}.{topic}")

    def wait(self) -> None:
        """Sleep until the current stream is done. CUDA would spin, on a core that readers need."""
        if self.name == "gpu" and not (stream := self.xp.cuda.get_current_stream()).done:
            stream.record(self.xp.cuda.Event(block=True, disable_timing=True)).synchronize()

    def to_host(self, array: Array) -> np.ndarray:
        return self.all_to_host([{"": array}])[0][""]

    def all_to_host(self, groups: list[dict[str, Array]]) -> list[dict[str, np.ndarray]]:
        """Copy the groups' arrays to the host, with a single wait for the stream."""
        copies: list[tuple[Array, np.ndarray]] = []
        fetched = [
            {name: self._host_buffer(a, copies) for name, a in group.items()} for group in groups
        ]
        if copies:
            # A copy that is queued behind a running kernel holds up those of other streams.
            self.wait()
            for array, out in copies:
                array.get(out=out, blocking=False)
            self.xp.cuda.get_current_stream().synchronize()
        return fetched

    def _host_buffer(self, array: Array, copies: list[tuple[Array, np.ndarray]]) -> np.ndarray:
        """Return the host's array for `array`, and add the copy that will fill it to `copies`.

        All buffers are allocated first, so that memory cannot run out once copies have begun.
        """
        if self.name == "cpu" or not isinstance(array, self.xp.ndarray):
            return np.asarray(array)
        if 0 < array.nbytes <= _LARGEST_PINNED_BYTES:
            # Other threads' copies would queue behind one into pageable memory.
            pinned = np.frombuffer(self.xp.cuda.alloc_pinned_memory(array.nbytes), np.uint8)
            out = pinned[: array.nbytes].view(array.dtype).reshape(array.shape)
        else:
            out = np.empty(array.shape, array.dtype)
        copies.append((array if array.flags.c_contiguous else array.copy(order="C"), out))
        return out


CPU = Device("cpu")
GPU = Device("gpu")
