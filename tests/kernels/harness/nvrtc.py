"""NVIDIA's run-time compiler, through ctypes. It needs no GPU and no driver."""

import ctypes
import functools
import importlib.metadata


@functools.cache
def _library():
    package = importlib.metadata.distribution("nvidia-cuda-nvrtc")
    files = {file.name.split(".so")[0]: package.locate_file(file) for file in package.files}
    ctypes.CDLL(files["libnvrtc-builtins"])  # NVRTC asks for it by name, and finds it loaded
    return ctypes.CDLL(files["libnvrtc"])


def version():
    return importlib.metadata.version("nvidia-cuda-nvrtc")


def compile_kernels(source, names, options):
    """Compile the named kernels to machine code. Returns the compiler's log and the PTX."""
    nvrtc, program = _library(), ctypes.c_void_p()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None)
    try:
        for name in names:
            assert not nvrtc.nvrtcAddNameExpression(program, name.encode())
        flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        failed = nvrtc.nvrtcCompileProgram(program, len(options), flags)
        log = _text(program, "ProgramLog")
        assert not failed, log
        return log, _text(program, "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _text(program, part):
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{part}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{part}")(program, text)
    return text.value.decode()
