"""Array in, array out. `cpu` (numba) and `gpu` (CuPy) hold twin modules with the same names."""
