"""The support tables also list expanded operators, and the documentation's copy is current."""

from pathlib import Path

import onnx

import partita
from partita_tools.operator_table import render_current_page


def test_docs_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    hint = "run: python -m partita_tools.operator_table > docs/operators.md"
    assert page.read_text(encoding="utf-8") == render_current_page(), hint


def test_decompositions_are_listed_with_opsets():
    rows = {(row.domain, row.op_type, row.tier): row for row in partita.supported_ops()}
    assert rows["", "Affine", "expanded"].opsets == (1, 9)
    assert rows["ai.onnx.ml", "TreeEnsemble", "expanded"].opsets == (5, None)
    assert "float64" in rows["ai.onnx.ml", "Scaler", "expanded"].dtypes


def test_ml_operators_and_functions_are_listed():
    expected = {
        (schema.domain, schema.name)
        for schema in onnx.defs.get_all_schemas()
        if schema.domain == "ai.onnx.ml" or schema.has_function
    }
    assert expected <= {(row.domain, row.op_type) for row in partita.supported_ops()}
