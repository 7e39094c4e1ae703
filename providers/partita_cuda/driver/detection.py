"""Detect whether CUDA is usable and, if not, report the cause and the remedy."""

import ctypes
import importlib.util
import sys
from collections.abc import Callable
from functools import cache

from partita.utils.locks import defer_fork
from partita.utils.signals import reraise_signal_exception

_INSTALL_HINT = 'run `pip install ".[cuda]"` in Partita\'s checkout'


def has_driver() -> bool:
    """Check without CuPy, which is slow to import and reports a missing driver as an outdated one."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        reraise_signal_exception(error)
        return False
    return True


def _get_nvrtc_version() -> object:
    with defer_fork():
        from cupy_backends.cuda.libs import nvrtc

    return nvrtc.getVersion()


def _get_cublaslt_version() -> object:
    with defer_fork():
        from nvmath.bindings import cublasLt

    return cublasLt.get_version()


def _get_cudnn_version() -> object:
    with defer_fork():
        import cudnn

    return cudnn.backend_version()


LIBRARIES: dict[str, Callable[[], object]] = {
    "NVRTC": _get_nvrtc_version,
    "cuBLASLt": _get_cublaslt_version,
    "cuDNN": _get_cudnn_version,
}


@cache
def get_unavailability_reason(device_id: int) -> str | None:
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed; {_INSTALL_HINT}"
    if not has_driver():
        return "no NVIDIA driver is installed; install one or, in a container, pass the GPU in"
    try:
        with defer_fork():
            from cupy.cuda import runtime
    except ImportError as error:
        reraise_signal_exception(error)
        return f"CuPy cannot be imported ({' '.join(str(error).split())}); {_INSTALL_HINT}"
    try:
        if runtime.driverGetVersion() // 1000 < runtime.runtimeGetVersion() // 1000:
            required_version = runtime.runtimeGetVersion() // 1000
            return f"the NVIDIA driver is too old for CUDA {required_version}; update it"
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        return f"no CUDA device is usable ({error}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if not 0 <= device_id < count:
        return f"there is no CUDA device {device_id}; choose a device_id below {count}"
    for name, probe in LIBRARIES.items():
        try:
            probe()
        except Exception as error:
            reraise_signal_exception(error)
            return f"{name} cannot be loaded ({' '.join(str(error).split())[:200]}); {_INSTALL_HINT}"
    return None
