"""A call with the previous call's shapes takes the fast path, and any other call stays correct."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import partita
from tests.support.cpu.compiled import create_compiled_session
from tests.support.graphs import GraphBuilder
from tests.support.nodes import assert_outputs_match, make_ints, make_normal

X, Z = make_normal(2, 3), make_normal(3)


def create_warm_session(model, feeds):
    session = create_compiled_session(model)
    for _ in range(2):
        session.run(None, feeds)
    assert session._fast_path.region.fast_call(session._fast_path.gather_inputs(feeds)) is not None
    return session


@pytest.fixture
def session():
    """Return a session whose region orders both inputs and outputs differently from the model."""
    g = GraphBuilder()
    x, z = g.add_input("x", ["n", 3]), g.add_input("z", [3])
    low, high = g.Sub(z, x), g.Add(z, x)
    model = g.build_model(low=low, high=high)
    model.graph.output.sort(key=lambda output: output.name)
    return create_warm_session(model, {"x": X, "z": Z})


@pytest.mark.parametrize("names", [None, ["high", "low"], ("low",), ["low", "high", "low"], ["x"]])
def test_results_follow_output_names_and_share_no_memory(session, names):
    x = make_normal(2, 3)
    first, second = (session.run(names, {"x": x, "z": Z}) for _ in range(2))
    values = {"high": Z + x, "low": Z - x, "x": x}
    assert_outputs_match(first, [values[name] for name in names or ("high", "low")], 0)
    arrays = [x, *first, *second]
    assert sum(np.shares_memory(a, b) for a in arrays for b in arrays) == len(arrays)


@pytest.mark.parametrize("x", [make_normal(5, 3), make_normal(3, 2).T, X[::-1], X.astype(">f4"), X.tolist()])
def test_other_layouts(session, x):
    assert_outputs_match(session.run(["low"], {"x": x, "z": Z}), [Z - np.float32(x)], 0)


@pytest.mark.parametrize("x", [X.view(np.int32), X.T, X.ravel(), X[..., None], None, "text"])
def test_invalid_feeds_raise(session, x):
    for feeds in {"x": x, "z": Z}, {"x": X, "y": Z}, {"x": X, "z": Z, "y": x}, [X, Z]:
        with pytest.raises(partita.InvalidArgument):
            session.run(None, feeds)


def test_shape_input_is_compared():
    g = GraphBuilder()
    model = g.build_model(g.Reshape(g.add_input("x", [2, 3]), g.add_input("shape", [2], np.int64)))
    session = create_warm_session(model, {"x": X, "shape": make_ints(3, 2)})
    assert session.run(None, {"x": X, "shape": make_ints(1, 6)})[0].shape == (1, 6)


def test_out_of_range_index_raises_and_leaves_session_usable():
    g = GraphBuilder()
    session = create_warm_session(g.build_model(g.Gather(Z, g.add_input("i", [1], np.int64))), {"i": make_ints(0)})
    with pytest.raises(partita.NodeFailed, match="Gather"):
        session.run(None, {"i": make_ints(3)})
    assert session.run(None, {"i": make_ints(2)}) == [Z[2]]


def test_reference_counts_are_balanced(session):
    initial_counts = sys.getrefcount(X), sys.getrefcount(X.dtype)
    for _ in range(1000):
        results = session.run(None, {"x": X, "z": Z})
    assert sys.getrefcount(results.pop()) == sys.getrefcount([np.empty(1)].pop())
    del results
    assert np.allclose((sys.getrefcount(X), sys.getrefcount(X.dtype)), initial_counts, atol=100)


def test_threads_share_a_session(session):
    def has_correct_results(offset):
        feeds = {"x": X + offset, "z": Z}
        return all((session.run(None, feeds)[0] == Z + feeds["x"]).all() for _ in range(500))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(has_correct_results, range(4)))
