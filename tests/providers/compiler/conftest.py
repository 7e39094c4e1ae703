import pytest

from partita_compiler.backend import compiled_region
from partita_cpu.compiled_tier import CompiledTier


@pytest.fixture
def programs(monkeypatch):
    """Each program that the compiled tier builds during the test: one per specialization."""
    recorded, compile_program = [], CompiledTier.compile_program

    def record_program(self, program):
        recorded.append(program)
        return compile_program(self, program)

    monkeypatch.setattr(CompiledTier, "compile_program", record_program)
    return recorded


@pytest.fixture
def specializations(monkeypatch):
    """Each `Specialization` that is compiled during the test."""
    recorded, compile_region = [], compiled_region.compile_region

    def record_specialization(*arguments):
        specialization, program = compile_region(*arguments)
        recorded.append(specialization)
        return specialization, program

    monkeypatch.setattr(compiled_region, "compile_region", record_specialization)
    return recorded
