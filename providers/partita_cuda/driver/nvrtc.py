"""Compile kernel source to machine code, through the disk cache. This needs no device."""

from cupy_backends.cuda.libs import nvrtc

from partita_compiler.backend.disk_cache import load_or_build

# CuPy's own compile options would flush subnormals. Contracting a model's separate multiply and add into an FMA could
# change a result by far more than one rounding error, as in exp(x*s - max(x*s)).
_OPTIONS = ("--std=c++17", "--ftz=false", "--fmad=false")


def compile_kernel(source: str, architecture: str) -> bytes:
    options = (*_OPTIONS, f"-arch=sm_{architecture}")

    def compile_source() -> bytes:
        program = nvrtc.createProgram(source, "kernel.cu", (), ())
        try:
            nvrtc.compileProgram(program, options)
            return nvrtc.getCUBIN(program)
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"NVRTC failed: {nvrtc.getProgramLog(program)}") from error
        finally:
            nvrtc.destroyProgram(program)

    return load_or_build(f"{nvrtc.getVersion()} {options} {source}", compile_source)
