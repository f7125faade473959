"""The GPU's kernels, run through CuPy on the stream that is current in the calling thread."""
