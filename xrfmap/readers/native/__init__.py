"""The parts of reading that call C directly, through ctypes or llvmlite."""
