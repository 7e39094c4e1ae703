"""The operator benchmark covers every operator, and reports speed-ups and mismatches."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import partita
from partita_tools.benchmarks import operators
from partita_tools.benchmarks.cases import CASES, SIZES, WITHOUT_CASE
from partita_tools.benchmarks.timing import measure_latency
from tests.support.nodes import create_onnxruntime_session


def test_every_standard_operator_has_case_or_exclusion():
    standard = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    registered = {
        row.op_type
        for row in partita.supported_ops()
        if row.domain in ("", "ai.onnx.ml") and (row.domain, row.op_type) in standard
    }
    assert sorted(registered - CASES.keys() - WITHOUT_CASE.keys()) == []
    assert sorted(CASES.keys() & WITHOUT_CASE.keys()) == []


def test_onnxruntime_runs_every_case():
    for op_type, factory in CASES.items():
        case = factory(SIZES["small"])
        model, feeds = case.build_model(op_type)
        assert len(create_onnxruntime_session(model).run(None, feeds)) == case.outputs, op_type


@pytest.mark.full
@pytest.mark.parametrize("op_type", sorted(CASES))
def test_every_case_matches_onnxruntime(op_type):
    result = operators.measure_operator(op_type, "small", seconds=1e-6, threads=1)
    assert (result.problem, result.skipped) == (None, None)


def run_command(*arguments):
    return CliRunner().invoke(operators.app, [*arguments, "--seconds", "0.001", "--threads", "1"])


def test_results_are_sorted_by_speedup():
    outcome = run_command("^(Relu|Add)$", "--json")
    rows = json.loads(outcome.stdout)
    assert outcome.exit_code == 0
    assert {(row["operator"], row["size"]) for row in rows} == {
        (op_type, size) for op_type in ("Relu", "Add") for size in SIZES
    }
    speedups = [row["speedup"] for row in rows]
    assert speedups == sorted(speedups)


def test_output_mismatch_sets_exit_status(monkeypatch):
    monkeypatch.setattr(partita.InferenceSession, "run", lambda _, names, feeds: [feeds["x0"]])
    outcome = run_command("^Relu$")
    assert outcome.exit_code == 1
    assert "the outputs differ" in outcome.stdout


@pytest.mark.parametrize("regex", ["(", "^NoSuchOperator$"])
def test_invalid_or_unmatched_pattern_is_usage_error(regex):
    assert run_command(regex).exit_code == 2


def test_output_comparison_tolerates_only_rounding():
    x = np.array([1, -2, np.nan], np.float32)
    assert operators.are_outputs_close([x * 1.00001, {1: 0.5}], [x, {1: 0.5}])
    assert operators.are_outputs_close([x + 1], [x], by_value=False)
    for wrong in (x + 0.01, x[:2], x.astype(np.float64), np.nan_to_num(x)):
        assert not operators.are_outputs_close([wrong], [x])
    assert not operators.are_outputs_close(np.array([1, 2]), np.array([1, 3]))


def test_latency_ignores_interrupted_batch():
    now, calls = 0.0, 0

    def call():
        nonlocal now, calls
        calls += 1
        now += 30 if calls == 40 else 1

    assert measure_latency(call, 100, clock=lambda: now) == 1
    assert 40 < calls < 130
