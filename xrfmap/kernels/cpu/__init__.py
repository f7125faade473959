"""numba kernels. They release the GIL, so worker threads run them side by side."""
