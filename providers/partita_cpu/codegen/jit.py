"""Compile LLVM IR to object files through the disk cache, and load object files into this process.

An exception between two of llvmlite's instructions can leave its lock held or free an object twice, so llvmlite is
called on a thread that runs no signal handlers.
"""

import hashlib
import weakref
from collections.abc import Callable, Collection
from functools import cache

import llvmlite
import llvmlite.binding as llvm

from partita.utils.interning import InternTable
from partita.utils.locks import create_lock, register_lock
from partita.utils.signals import call_uninterrupted
from partita_compiler.backend.disk_cache import compute_source_digest, load_or_build
from partita_cpu.codegen.builder import ModuleBuilder
from partita_cpu.codegen.target import Target
from partita_cpu.runtime.program import ObjectFile

# llvmlite is not thread-safe.
_lock = create_lock()
# llvmlite's own lock is also acquired by finalizers and by its other users, such as Numba.
register_lock(llvm.ffi.lib._lock._lock)


@cache
def _get_llvm_target(triple: str) -> llvm.Target:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(triple)


@cache
def _get_target_machine(target: Target) -> llvm.TargetMachine:
    kind = _get_llvm_target(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, jit=True)


def compile_object(module: ModuleBuilder) -> bytes:
    """Compile `module` for its target, which need not be the host."""
    with _lock:
        machine = _get_target_machine(module.target)
        # LLVM frees constants only with their context, so each module gets its own.
        with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
            parsed.data_layout = str(machine.target_data)
            parsed.verify()
            tuning = llvm.create_pipeline_tuning_options(speed_level=1)
            # The generators already vectorise and unroll.
            tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
            builder = llvm.create_pass_builder(machine, tuning)
            passes = builder.getModulePassManager()
            passes.run(parsed, builder)
            # llvmlite 0.50 never frees this: the wrong base class's `_dispose` comes first.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
            return machine.emit_object(parsed)


# A finalizer written in Python would discard the exception of a signal handler that ran inside it.
_engines: dict[weakref.ref["Library"], llvm.ExecutionEngine] = {}
_dead_libraries: list[weakref.ref["Library"]] = []


class Library:
    """A loaded object file. Once it is unreferenced, creating the next `Library` unloads it."""

    def __init__(self, code: bytes) -> None:
        self.code = code
        while _dead_libraries:
            _engines.pop(_dead_libraries.pop()).close()
        # Each engine owns a machine. Linking needs none of the features, which are slow to parse.
        machine = _get_llvm_target(llvm.get_process_triple()).create_target_machine(jit=True)
        # An engine must start with a module, and compiling even an empty one takes a millisecond.
        with llvm.parse_assembly("") as empty:
            self._engine = llvm.create_mcjit_compiler(empty, machine)
            self._engine.remove_module(empty)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._addresses: dict[str, int] = {}
        _engines[weakref.ref(self, _dead_libraries.append)] = self._engine

    def find_address(self, name: str) -> int:
        return self.find_addresses([name])[0]

    def find_addresses(self, names: Collection[str]) -> list[int]:
        def resolve_names() -> None:
            with _lock:
                self._addresses |= {name: self._engine.get_function_address(name) for name in names}

        if not self._addresses.keys() >= set(names):
            call_uninterrupted(resolve_names)
        return [self._addresses[name] for name in names]


_loaded_libraries = InternTable()


@cache
def _get_key_prefix(target: Target) -> str:
    return f"{compute_source_digest('partita_cpu')} {llvmlite.__version__} {target} "


def get_object_file(description: str, target: Target, build_module: Callable[[], ModuleBuilder]) -> ObjectFile:
    """Compile the result of `build_module` unless it is loaded or on disk. `description` must identify the code."""
    key = hashlib.sha256((_get_key_prefix(target) + description).encode()).hexdigest()

    def read_or_compile() -> bytes:
        with _lock:
            return load_or_build(key, lambda: compile_object(build_module()))

    library = _loaded_libraries.get(key)
    return ObjectFile(key, library.code if library else call_uninterrupted(read_or_compile))


def load_object(object_file: ObjectFile) -> Library:
    def create_library() -> Library:
        with _lock:
            return Library(object_file.code)

    return _loaded_libraries.get(object_file.key) or call_uninterrupted(
        lambda: _loaded_libraries.get_or_create(object_file.key, create_library)
    )


def load_library(description: str, target: Target, build_module: Callable[[], ModuleBuilder]) -> Library:
    return load_object(get_object_file(description, target, build_module))
