"""Compile the CUDA sources with NVRTC, the compiler that CuPy uses. No GPU is needed.

    python .ci/compile_cuda.py [NAME ...]

Each `// check: MACRO=value ...` line of a `.cu` file is one specialisation to compile.
"""

import ctypes
import re
import shlex
import sys
from importlib import metadata

from xrfmap.kernels.gpu import cuda, inflate

# The oldest compute capability that a kernel must compile for. What does so runs on later cards.
OLDEST, EXCEPTIONS = 60, {"inflate": inflate.OLDEST_GPU}


def load_nvrtc() -> ctypes.CDLL:
    files = {file.name: file for file in metadata.files("nvidia-cuda-nvrtc-cu12") or []}
    # NVRTC opens its built-ins by name, which works once they are in the process.
    builtins = next(name for name in files if name.startswith("libnvrtc-builtins.so"))
    ctypes.CDLL(str(files[builtins].locate()))
    return ctypes.CDLL(str(files["libnvrtc.so.12"].locate()))


def complaints(nvrtc: ctypes.CDLL, source: str, capability: int) -> tuple[bool, str]:
    """Whether the compilation failed, and the compiler's log."""
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"macros", 0, None, None)
    options = [option.encode() for option in (*cuda.OPTIONS, f"-arch=sm_{capability}")]
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    size = ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status != 0, re.sub(r".*Architectures prior to.*\n?", "", log.value.decode())


def main(names: list[str]) -> int:
    if sys.platform != "linux":
        print("skipped: the CUDA sources are compiled on Linux only")
        return 0
    nvrtc = load_nvrtc()
    failures = 0
    for name in names or sorted(path.stem for path in cuda.FOLDER.glob("*.cu")):
        text = (cuda.FOLDER / f"{name}.cu").read_text(encoding="utf-8")
        checks = re.findall(r"^// check:(.*)$", text, flags=re.MULTILINE)
        if not checks:
            print(f"FAILED {name}.cu has no '// check:' line")
            failures += 1
        for check in checks:
            macros = dict(word.split("=", 1) for word in shlex.split(check))
            failed, log = complaints(nvrtc, cuda.source(name, macros), EXCEPTIONS.get(name, OLDEST))
            print(f"{'FAILED' if failed else 'ok'} {name}.cu{check}\n{log}".strip())
            failures += failed
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
