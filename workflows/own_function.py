"""Functions for own_function.yaml. Each gets a numpy array on the CPU and a CuPy one on a GPU."""

import functools

import numpy as np


@functools.cache
def anscombe_kernel():
    import cupy

    return cupy.ElementwiseKernel(
        "T counts", "float32 result", "result = 2 * sqrt(counts + 0.375)", "anscombe"
    )


def anscombe(counts):
    """Turn Poisson noise into noise of about 1, at any count. One fused kernel on a GPU."""
    if isinstance(counts, np.ndarray):
        return 2 * np.sqrt(counts + 0.375)
    return anscombe_kernel()(counts)


def local_range(image, radius):
    """The brightest minus the darkest pixel nearby. It needs a halo of `radius`."""
    if isinstance(image, np.ndarray):
        from scipy import ndimage
    else:
        from cupyx.scipy import ndimage
    size = 2 * radius + 1
    return ndimage.maximum_filter(image, size) - ndimage.minimum_filter(image, size)
