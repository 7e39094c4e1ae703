"""Digests and module discovery cover subpackages."""

import subprocess
import sys

import pytest

from partita.utils.packages import hash_packages


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    root = tmp_path / "sample_backend"
    (root / "kernels" / "matmul").mkdir(parents=True)
    for name in ("__init__.py", "kernels/__init__.py", "kernels/matmul/tiles.py", "kernels/a.cu"):
        (root / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield root
    for name in [name for name in sys.modules if name.startswith(root.name)]:
        del sys.modules[name]


@pytest.mark.parametrize("name", ["kernels/matmul/tiles.py", "kernels/a.cu"])
def test_editing_a_nested_source_changes_the_digest(package_directory, name):
    original_digest = hash_packages("sample_backend")
    (package_directory / name).write_text("TILE_SIZE = 8")
    assert hash_packages("sample_backend") != original_digest


def test_renaming_a_source_changes_the_digest(package_directory):
    original_digest = hash_packages("sample_backend")
    (package_directory / "kernels/a.cu").rename(package_directory / "kernels/b.cu")
    assert hash_packages("sample_backend") != original_digest


def test_bytecode_does_not_change_the_digest(package_directory):
    original_digest = hash_packages("sample_backend")
    (package_directory / "kernels/__pycache__").mkdir()
    (package_directory / "kernels/__pycache__/tiles.pyc").write_bytes(b"bytecode")
    assert hash_packages("sample_backend") == original_digest


# The search path of the package gains a directory before its `__init__` is executed.
FIND_NESTED_OPERATOR = """
import importlib, importlib.machinery, sys
package_name, directory, module_name, table_name = sys.argv[1:]

class ExtendingFinder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == package_name:
            spec = super().find_spec(name, path, target)
            spec.submodule_search_locations.append(directory)
            return spec

sys.meta_path.insert(0, ExtendingFinder)
table = getattr(importlib.import_module(module_name), table_name)
print(sum(versions[0].op_type == "Nested" for versions in table))
"""


@pytest.mark.parametrize(
    ("module_name", "table_name"),
    [
        ("partita.operators.decompositions.builder", "DECOMPOSITIONS"),
        ("partita.operators.inference.registry", "SHAPE_RULES"),
        ("partita_compiler.lowering.registry", "LOWERINGS"),
        ("partita_coreml.builders.interface", "_BUILDERS"),
        ("partita_cpu.reference.registry", "KERNELS"),
    ],
)
def test_operator_in_a_nested_module_is_registered(tmp_path, module_name, table_name):
    inner_directory = tmp_path / "outer" / "inner"
    inner_directory.mkdir(parents=True)
    for directory in (inner_directory.parent, inner_directory):
        (directory / "__init__.py").touch()
    (inner_directory / "operators.py").write_text(
        f"from {module_name} import {table_name}\n{table_name}.register('Nested')(abs)"
    )
    arguments = [module_name.rpartition(".")[0], tmp_path, module_name, table_name]
    output = subprocess.check_output([sys.executable, "-c", FIND_NESTED_OPERATOR, *arguments])
    assert int(output) == 1
