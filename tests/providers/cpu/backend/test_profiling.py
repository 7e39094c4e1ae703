"""Timing the kernels of compiled regions."""

from partita_cpu.backend import profiling
from tests.support.cpu.compiled import create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import make_normal


def test_timings_describe_call_sizes():
    g = GraphBuilder()
    session = create_compiled_session(g.build_model(g.Tanh(g.MatMul(g.add_input("x", ["n", 8]), g.add_weight(8, 20)))))
    session.run(None, {"x": make_normal(3, 8)})
    with profiling.record_kernels() as timings:
        for rows in (3, 50):
            session.run(None, {"x": make_normal(rows, 8)})
    assert [(t.description, t.flops) for t in timings] == [
        ("m=3 n=20 k=8 tanh", 960),
        ("m=50 n=20 k=8 tanh", 16000),
    ]
    session.run(None, {"x": make_normal(3, 8)})
    with profiling.record_kernels() as timings:
        pass
    assert timings == []
