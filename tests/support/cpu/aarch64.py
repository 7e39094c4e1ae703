"""Cross-compile programs for aarch64 on any host, and run them under qemu-user.

The driver, the microkernels and a program's kernels are linked with a small start routine. It reads a memory image of
everything that a call points to, runs the driver on it, and writes the image back.
"""

import functools
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np

from partita.provider import decline_fast_call
from partita_compiler.backend.weight_cache import WeightCache
from partita_cpu.backend.compilation import CpuProgram, get_driver_object
from partita_cpu.codegen import driver, jit
from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder, Pointer, Value
from partita_cpu.codegen.target import NEON
from partita_cpu.runtime import abi
from partita_cpu.runtime.executor import Executor
from partita_cpu.runtime.linker import Runtime
from partita_cpu.runtime.thread_pool import ThreadPool, get_thread_pool

_SYSROOT = Path("/usr/aarch64-linux-gnu")
_QEMU = "qemu-aarch64"
_LINKER, _NM, _OBJCOPY = (f"aarch64-linux-gnu-{tool}" for tool in ("ld", "nm", "objcopy"))

_BASE, _MAPPED_BYTES = 1 << 32, 1 << 28  # The image's mapping. The workspace follows the image in it.
_SIZE, _CALL, _ARRAYS, _WORKSPACE, _THREADS, _POOL, _HEADER = range(7)  # The image's first words.
_FIRST_PLACEHOLDER = 1 << 60  # Placeholders for function addresses count up from here.


def describe_missing_tools() -> str | None:
    if all(map(shutil.which, (_QEMU, _LINKER, _NM, _OBJCOPY))) and (_SYSROOT / "lib/libm.so.6").exists():
        return None
    return "needs the Debian packages qemu-user, binutils-aarch64-linux-gnu and libc6-arm64-cross"


class CrossCompiledProgram(CpuProgram):
    """A program for NEON, whose calls run in the emulator."""

    def __init__(self, program, thread_count: int, directory: Path) -> None:
        self.objects: list[bytes] = []
        self._symbols: dict[int, str] = {}
        self._thread_count, self._directory = thread_count, directory
        runtime = Runtime(self._load_object, get_driver_object(NEON), get_fast_path=None)
        runtime.run = self._run_emulated
        with mock.patch.object(ThreadPool, "start_workers"):
            executor = Executor(runtime, thread_count)
        super().__init__(program, NEON, WeightCache(), executor)

    def create_fast_path(self, sizes, inputs, shape_input_indices):
        return decline_fast_call

    def _load_object(self, object_file):
        """Return a library of placeholder addresses. Kernels share one symbol name, so each gets its object's index."""
        index = len(self.objects)
        self.objects.append(object_file.code)

        def find_address(name: str) -> int:
            placeholder = _FIRST_PLACEHOLDER + len(self._symbols)
            self._symbols[placeholder] = f"{name}{index}" if name == abi.ENTRY_POINT else name
            return placeholder

        return mock.Mock(find_address=find_address, find_addresses=lambda names: [*map(find_address, names)])

    @functools.cached_property
    def _addresses(self) -> dict[str, int]:
        """The address of each symbol. The first access links the executable."""
        paths = []
        for index, code in enumerate([*self.objects, jit.compile_object(_build_start_module())]):
            paths.append(path := self._directory / f"{index}.o")
            path.write_bytes(code)
            subprocess.run([_OBJCOPY, f"--redefine-sym={abi.ENTRY_POINT}={abi.ENTRY_POINT}{index}", path], check=True)
        loader, *libraries = (_SYSROOT / "lib" / name for name in ("ld-linux-aarch64.so.1", "libm.so.6", "libc.so.6"))
        output = self._directory / "program"
        command = [_LINKER, "-o", output, "-dynamic-linker", loader, *paths, *libraries, loader]
        subprocess.run(command, check=True)
        lines = subprocess.check_output([_NM, "--defined-only", output], text=True).splitlines()
        return {name: int(address, 16) for address, _, name in map(str.split, lines)}

    def _run_emulated(self, descriptor: bytes, arrays: tuple[np.ndarray, ...], _workspace: int) -> int:
        image = bytearray(8 * _HEADER)
        relocations = {placeholder: self._addresses[name] for placeholder, name in self._symbols.items()}

        def append_bytes(data: bytes) -> int:
            image.extend(bytes(-len(image) % 128))
            image.extend(data)
            return _BASE + len(image) - len(data)

        def append_words(words) -> int:
            return append_bytes(np.array([relocations.get(word, word) for word in words], np.int64).tobytes())

        linked = self._linked
        for array in (*self.data.weights, self._executor.runtime.zeros):
            relocations[array.ctypes.data] = append_bytes(array.tobytes())
        for table in (linked.entries, linked.microkernel_table):
            relocations[table.ctypes.data] = append_words(table.tolist())
        shift = relocations[linked.entries.ctypes.data] - linked.entries.ctypes.data
        relocations[linked.call_table.ctypes.data] = append_bytes((linked.call_table + shift).tobytes())
        pool = relocations[get_thread_pool().address] = append_bytes(b"")
        append_words(self._build_pool_words(pool))
        image.extend(bytes(self._thread_count * abi.SCRATCH_BYTES + (1 << 12)))
        addresses = [append_bytes(array.tobytes()) for array in arrays]
        # A minimal Python tuple of NumPy arrays, with only the fields that the driver reads.
        objects = [append_words([0] * abi.ARRAY_DATA + [address]) for address in addresses]
        header = {
            _CALL: append_words(np.frombuffer(descriptor, np.int64).tolist()),
            _ARRAYS: append_words([0] * abi.TUPLE_ITEMS + objects),
            _WORKSPACE: append_bytes(b""),
            _SIZE: len(image),
            _THREADS: self._thread_count,
            _POOL: pool,
        }
        image[: 8 * _HEADER] = np.array([header[i] for i in range(_HEADER)], np.int64).tobytes()

        command = [_QEMU, "-cpu", "cortex-a72", "-L", _SYSROOT, self._directory / "program"]
        done = subprocess.run(command, input=image, stdout=subprocess.PIPE, timeout=300)
        assert done.returncode in (0, 1) and len(done.stdout) == len(image), done.returncode
        for array, address in list(zip(arrays, addresses, strict=True))[self.data.input_count :]:
            array.flat = np.frombuffer(done.stdout, array.dtype, array.size, address - _BASE)
        return done.returncode

    def _build_pool_words(self, pool: int) -> list[int]:
        """Build the thread pool's state, which each thread's scratch follows. Workers yield instead of sleeping."""
        words = [0] * (abi.FIRST_WORKER_STATE + self._thread_count * abi.WORKER_STATE_WORDS)
        for function in (abi.ACQUIRE, abi.RELEASE, abi.YIELD):
            words[function] = self._addresses["step_aside"]
        for index in range(self._thread_count):
            worker_state = abi.FIRST_WORKER_STATE + index * abi.WORKER_STATE_WORDS
            words[worker_state + abi.WORKER_POOL], words[worker_state + abi.WORKER_INDEX] = pool, index
            words[worker_state + abi.WORKER_SCRATCH] = pool + 8 * len(words) + index * abi.SCRATCH_BYTES
        return words


def _build_start_module() -> ModuleBuilder:
    module = ModuleBuilder(NEON)
    FunctionBuilder(module, "step_aside", 3).call_external("sched_yield", "i64")
    builder = FunctionBuilder(module, "_start", 0)

    def call_libc(name, *words):
        return Value(builder, builder.call_external(name, "i64", *map(builder.to_value, words)), np.dtype(np.int64))

    def transfer_image(name, descriptor, size):
        done = builder.new_variable(0)
        with builder.emit_loop() as break_unless:
            count = call_libc(name, descriptor, done.value + _BASE, size - done.value)
            break_unless(count > 0)
            done.value += count

    readable_and_writable, private_fixed_and_anonymous = 0x3, 0x32
    image = builder.to_pointer(
        call_libc("mmap", _BASE, _MAPPED_BYTES, readable_and_writable, private_fixed_and_anonymous, -1, 0)
    )
    transfer_image("read", 0, _MAPPED_BYTES)
    module.declarations["worker_main"] = "declare i64 @worker_main(i64)"
    work = Pointer(builder, "@worker_main", image.dtype).address
    with builder.emit_for(1, image[_THREADS]) as index:
        worker_state = driver._get_worker_state(builder.to_pointer(image[_POOL]), index)
        handle = Pointer(builder, builder.emit_alloca("i64"), image.dtype)
        call_libc("pthread_create", handle.address, 0, work, worker_state.address)
    failed = call_libc("run", image[_CALL], image[_ARRAYS], image[_WORKSPACE])
    transfer_image("write", 1, image[_SIZE])
    call_libc("_exit", failed)
    return module
