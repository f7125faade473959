"""CuPy kernels. They run on the stream that is current in the calling thread."""
