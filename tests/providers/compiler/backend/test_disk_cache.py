"""Any failure of the disk cache costs at most a recompile."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from partita_compiler.backend import disk_cache


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PARTITA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def count_builds(*keys):
    build = Mock(return_value=b"machine code")
    assert [disk_cache.load_or_build(key, build) for key in keys] == [b"machine code"] * len(keys)
    return build.call_count


def test_each_key_is_built_once(cache_directory):
    assert count_builds("a", "b", "a", "b") == 2


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_corrupt_entry_is_rebuilt(cache_directory, corrupt):
    count_builds("a")
    [entry] = cache_directory.iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert count_builds("a", "a") == 1


def test_entry_of_another_key_is_rejected(cache_directory):
    count_builds("a", "b")
    first, second = cache_directory.iterdir()
    first.write_bytes(second.read_bytes())
    assert count_builds("a", "b") == 1


def test_build_succeeds_if_directory_cannot_be_created(cache_directory):
    cache_directory.parent.write_text("a file blocks the path")
    assert count_builds("a", "a") == 2


@pytest.mark.parametrize("failing_function", ["tempfile.mkdtemp", "os.replace"])
def test_read_only_cache_is_read(cache_directory, monkeypatch, failing_function):
    count_builds("a")
    # Permission bits would not stop root.
    monkeypatch.setattr(failing_function, Mock(side_effect=PermissionError))
    monkeypatch.setattr(os, "utime", Mock(side_effect=PermissionError))
    assert count_builds("a", "b", "b") == 2
    assert len(list(cache_directory.iterdir())) == 1


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_cache_ignores_world_writable_directory(cache_directory):
    count_builds("a")
    cache_directory.chmod(0o777)
    assert count_builds("a") == 1


def test_eviction_keeps_most_recently_used_entries(tmp_path):
    cache = disk_cache.DiskCache(tmp_path, max_bytes=25)
    paths = [cache.write_entry(key, lambda path: path.write_bytes(bytes(10))) for key in "abcd"]
    for age, path in enumerate(paths):
        os.utime(path, (1000 - age, 1000 - age))
    cache.evict_entries(newest=paths[0])
    assert set(tmp_path.iterdir()) == set(paths[:2])


def test_eviction_deletes_only_stale_temporary_directories(tmp_path):
    for name in "partita-draft-stale", "partita-draft-active", "unrelated":
        (tmp_path / name).mkdir()
    for name in "partita-draft-stale", "unrelated":
        os.utime(tmp_path / name, (0, 0))
    disk_cache.DiskCache(tmp_path, max_bytes=0).evict_entries(newest=tmp_path / "absent")
    assert {path.name for path in tmp_path.iterdir()} == {"partita-draft-active", "unrelated"}


def test_cache_stays_bounded_despite_unrelated_files(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 0)
    count_builds("a")
    (cache_directory / "unrelated").mkdir()
    (cache_directory / "unrelated" / "file").touch()
    os.utime(cache_directory / "unrelated", (2**31, 2**31))  # It is the most recently used.
    count_builds(*map(str, range(1500)))
    assert len(list(cache_directory.iterdir())) < 750


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_cache_is_private_and_ignores_directory_of_another_user(cache_directory, monkeypatch):
    count_builds("a")
    assert not any(
        path.stat().st_mode & 0o077 for path in (cache_directory.parent, cache_directory, *cache_directory.iterdir())
    )
    monkeypatch.setattr(os, "getuid", Mock(return_value=os.getuid() + 1))
    assert count_builds("a") == 1


COUNT_COMPILES = """
from unittest import mock
from partita_cpu.codegen import jit
from tests.support.cpu.compiled import assert_matches_numpy
from tests.support.models import CHAIN, make_floats, parse_model

with mock.patch.object(jit, "compile_object", wraps=jit.compile_object) as compile_object:
    assert_matches_numpy(parse_model(CHAIN), [{"x": make_floats(1, -2, 3)}], threads=[1])
print(compile_object.call_count)
"""


@pytest.fixture
def count_process_compiles(pytestconfig):
    """A function that counts the compilations in a new process, which also checks its result."""

    def count_compiles(prelude=""):
        command = [sys.executable, "-c", prelude + COUNT_COMPILES]
        return int(subprocess.check_output(command, cwd=pytestconfig.rootpath))

    return count_compiles


def test_processes_write_concurrently(cache_directory, count_process_compiles):
    with ThreadPoolExecutor(2) as executor:
        counts = list(executor.map(count_process_compiles, ["", ""]))
    assert sum(counts) >= len(list(cache_directory.iterdir())) >= max(counts) > 0
    assert count_process_compiles() == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_full_disk_leaves_no_partial_files(cache_directory, count_process_compiles):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert count_process_compiles(f"import sys; sys.dont_write_bytecode = True; {limit}") > 1
    assert list(cache_directory.iterdir()) == []


def test_llvm_version_changes_the_cache_key(cache_directory, count_process_compiles):
    assert count_process_compiles("import llvmlite; llvmlite.__version__ += '.1'") == count_process_compiles() > 1


def test_later_process_recompiles_only_corrupt_entries(cache_directory, count_process_compiles):
    assert count_process_compiles() == len(list(cache_directory.iterdir())) > 1
    smallest = min(cache_directory.iterdir(), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes()[:100])
    assert count_process_compiles() == 1


def test_editing_a_nested_kernel_module_changes_the_cache_key(cache_directory, count_process_compiles, tmp_path):
    kernel_path = tmp_path / "backend" / "kernels" / "matmul" / "tiles.py"
    kernel_path.parent.mkdir(parents=True)
    kernel_path.write_text("TILE_SIZE = 4")
    prelude = f"import partita_cpu; partita_cpu.__path__.append({str(tmp_path / 'backend')!r})"
    compile_count = count_process_compiles(prelude)
    kernel_path.write_text("TILE_SIZE = 8")
    assert count_process_compiles(prelude) == compile_count > 0
