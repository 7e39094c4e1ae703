"""The benchmarks run and check their results. Their timings are not asserted."""

import json

import pytest
import typer

from partita_tools.benchmarks import direct_calls, sparse


@pytest.mark.full
@pytest.mark.parametrize("layout", ["csr", "coo"])
def test_sparse_matmul_matches_on_all_runtimes(layout, capsys):
    with pytest.raises(typer.Exit):
        sparse.main(size=100, layout=layout, seconds=0.001, as_json=True)
    results = json.loads(capsys.readouterr().out)
    assert [result["agrees"] for result in results.values()] == [True] * 3


def test_direct_calls():
    result = direct_calls.measure_operator("Add", 0.001)
    assert result["tier"] == "compiled"
    assert min(result[f"{api}_seconds"] for api in ("create_op", "ops", "numpy")) > 0
