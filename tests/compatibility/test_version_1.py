"""Files from commit 4911c10 work unchanged. Never regenerate them: add a directory for a new format version."""

import pickle
import runpy
from pathlib import Path

import numpy as np

import partita
from partita.custom_ops.definition import CustomOpDefinition
from partita.testing import check_provider

FIXTURE_DIRECTORY = Path(__file__).parent / "version_1"


def load_pickle(name):
    return pickle.loads((FIXTURE_DIRECTORY / f"{name}.pickle").read_bytes())


def assert_options_restored(options):
    assert options == partita.SessionOptions(
        providers=[("CPUExecutionProvider", {"lanes": 4})],
        intra_op_num_threads=1,
        logid="stored",
        use_deterministic_compute=True,
        graph_optimization_level=partita.GraphOptimizationLevel.ORT_ENABLE_BASIC,
        execution_mode=partita.ExecutionMode.ORT_PARALLEL,
        execution_order=partita.ExecutionOrder.PRIORITY_BASED,
        free_dimensions={("dim_param", "n"): 2},
        config_entries={"key": "value"},
    )


def test_pickled_options_load():
    assert_options_restored(load_pickle("options"))


def test_pickled_session_runs():
    """The model computes x @ w + half + s, with `w` from external data, `half` in float16 and `s` sparse."""
    session = load_pickle("session")
    x = np.arange(40, dtype=np.float32).reshape(2, 20)
    expected = x @ np.arange(400).reshape(20, 20) + np.arange(20) + 7 * (np.arange(20) == 3)
    for candidate in session, pickle.loads(pickle.dumps(session)):
        np.testing.assert_array_equal(candidate.run(None, {"x": x})[0], expected)
        assert candidate.get_inputs()[0].shape == [2, 20]
        assert candidate.get_modelmeta().producer_name == "fixture"
        assert {record.tier for record in candidate.placement() if record.provider} == {"compiled"}
        assert_options_restored(candidate.get_session_options())


def test_provider_example_passes_check():
    provider = runpy.run_path(FIXTURE_DIRECTORY / "partita_scipy.py.txt")["SciPyProvider"]
    report = check_provider(provider, "test_(erf|sigmoid)")
    assert report.ok, report


def test_pickled_session_keeps_attributes():
    """`definition` is what cloudpickle stores with each custom operator."""
    session = load_pickle("session_with_attributes")
    assert session.inputs == session.get_inputs()
    assert session.metadata == session.get_modelmeta()
    assert [record.op_type for record in session.records] == ["Neg"]
    assert session.run(None, {"x": session.ort_value}, session.run_options)[0].tolist() == [0, -2]
    assert session.sparse.to_dense().tolist() == [0, 2]
    assert session.functions == [getattr(partita, function.__name__) for function in session.functions]
    assert session.definition == CustomOpDefinition("my.domain", "Negate", 1, None, None, None, False, np.negative)
