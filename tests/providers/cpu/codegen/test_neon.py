"""Kernels cross-compiled for aarch64."""

import numpy as np
import pytest

import partita
from partita_cpu.compiled_tier import CompiledTier
from tests.support.cpu import aarch64
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_floats, make_ints, make_normal
from tests.support.random_graphs import TOLERANCE, generate_portable_graph
from tests.support.tiny_models import TINY_MODELS

ELF_MACHINE, AARCH64 = 18, 183  # The offset of e_machine in an ELF header, and its value for aarch64.


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_models_compile(name, monkeypatch, tmp_path):
    objects, build = [], CompiledTier.compile_program

    def build_for_both(self, program):
        objects.extend(aarch64.CrossCompiledProgram(program, 1, tmp_path).objects)
        return build(self, program)

    monkeypatch.setattr(CompiledTier, "compile_program", build_for_both)
    model, feeds = TINY_MODELS[name](layer_count=1)
    assert_matches_numpy(model, [feeds()], threads=[1])
    assert len(objects) > 6
    assert {(code[:4], code[ELF_MACHINE]) for code in objects} == {(b"\x7fELF", AARCH64)}


@pytest.mark.full
class TestEmulated:
    @pytest.fixture(autouse=True)
    def emulate(self, monkeypatch, tmp_path_factory):
        if reason := aarch64.describe_missing_tools():
            pytest.skip(reason)

        def build(tier, program):
            directory = tmp_path_factory.mktemp("aarch64")
            return aarch64.CrossCompiledProgram(program, tier.settings.threads, directory)

        monkeypatch.setattr(CompiledTier, "compile_program", build)

    @pytest.mark.parametrize("name", TINY_MODELS)
    def test_tiny_models(self, name):
        model, feeds = TINY_MODELS[name]()
        assert_matches_numpy(model, [feeds(), feeds(1), feeds(3, 101)], threads=[1, 3])

    def test_every_tile(self):
        g = GraphBuilder()
        x = g.add_input("x", ["m", 770])
        matmuls = [g.MatMul(x, g.add_weight(770, n, scale=0.03)) for n in (3, 8, 11, 16, 33)]
        series = ({"x": make_normal(rows, 770)} for rows in (*range(1, 10), 200))
        assert_matches_numpy(g.build_model(*matmuls), series, threads=[2])

    def test_functions(self):
        g = GraphBuilder()
        x = g.add_input("x", ["n"])
        results = [g.add_node(name, x) for name in ("Exp", "Log", "Tanh", "Erf", "Round", "Relu")]
        samples = np.arange(0, 2**32, 65521).astype(np.uint32).view(np.float32)
        feeds = {"x": np.concatenate([samples, make_floats(np.inf, -np.inf)])}
        with np.errstate(invalid="ignore"):
            assert_matches_numpy(g.build_model(*results), [feeds], threads=[1], tolerance=1e-6)

    def test_out_of_range_index(self):
        g = GraphBuilder()
        session = create_compiled_session(g.build_model(g.Gather(make_normal(4), g.add_input("i", ["n"], np.int64))))
        with pytest.raises(partita.NodeFailed, match="Gather"):
            session.run(None, {"i": make_ints(0, 4)})

    @pytest.mark.parametrize("seed", range(100))
    def test_random_graph(self, seed):
        assert_matches_numpy(*generate_portable_graph(seed), threads=[1 + seed % 2], tolerance=TOLERANCE)
