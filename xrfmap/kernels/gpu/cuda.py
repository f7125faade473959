"""Compile the `.cu` files beside this module with NVRTC, through CuPy.

A file is specialised by macros and exports `extern "C"` kernels, which CuPy can keep in its
cache on disk. Lines such as `// check: T=uint16 SIZE=3` name the specialisations that
`.ci/compile_cuda.py` compiles on a machine without a GPU.
"""

import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parent
OPTIONS = ("--std=c++17",)

# NVRTC has no standard headers. These names are numpy's, so a dtype can be a macro's value.
_PRELUDE = """\
using int8 = signed char;   using uint8 = unsigned char;
using int16 = short;        using uint16 = unsigned short;
using int32 = int;          using uint32 = unsigned int;
using int64 = long long;    using uint64 = unsigned long long;
using float32 = float;      using float64 = double;
"""

_compiling: dict[tuple[Any, ...], threading.Lock] = {}
_modules: dict[tuple[Any, ...], Any] = {}
_kernels: dict[tuple[Any, ...], Any] = {}


def kernel(file: str, name: str, **macros: Any) -> Any:
    """The `cupy.RawKernel` called `name` in `<file>.cu`, compiled once for these macros.

    A macro's value is a number, a bool, a numpy dtype or one line of C++. In a launch, a Python
    int arrives as `int64` and a Python float as `float64`.
    """
    import cupy

    module_key = (cupy.cuda.runtime.getDevice(), file, *macros.items())
    if (found := _kernels.get((module_key, name))) is not None:
        return found
    with _compiling.setdefault(module_key, threading.Lock()):
        if module_key not in _modules:
            _modules[module_key] = cupy.RawModule(code=source(file, macros), options=OPTIONS)
        return _kernels.setdefault((module_key, name), _modules[module_key].get_function(name))


def source(file: str, macros: Mapping[str, Any]) -> str:
    """The whole text to compile. Headers are pasted in, so that the cache sees them change."""
    definitions = "".join(f"#define {name} {_spelled(value)}\n" for name, value in macros.items())
    return _PRELUDE + definitions + _with_headers(f"{file}.cu")


def _with_headers(name: str) -> str:
    text = f'#line 1 "{name}"\n' + (FOLDER / name).read_text(encoding="utf-8")

    def pasted(include: re.Match[str]) -> str:
        next_line = text.count("\n", 0, include.end()) + 1
        return f'{_with_headers(include[1])}\n#line {next_line} "{name}"'

    return re.sub(r'^#include "(\w+\.cuh)"$', pasted, text, flags=re.MULTILINE)


def _spelled(value: Any) -> str:
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return str(int(value) if isinstance(value, bool) else value)
