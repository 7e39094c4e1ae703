"""The callable for Ray Data, without a cluster."""

import numpy as np
import pytest

import partita
from partita.ray import Predictor
from tests.support.models import CHAIN, make_floats, parse_model


def test_columns_are_mapped_retained_and_added():
    batch = {"id": make_floats(0, 1), "signal": make_floats(1, 2)}
    result = Predictor(parse_model(CHAIN), inputs={"x": "signal"})(batch)
    assert list(result) == ["id", "signal", "y"] and result["y"].tolist() == [2, 4]
    chosen = Predictor(parse_model(CHAIN), inputs={"x": "signal"}, outputs=["a"], keep=["id"])(batch)
    assert list(chosen) == ["id", "a"] and chosen["a"].tolist() == [-1, -2]


def test_column_of_lists_is_stacked():
    predictor = Predictor(parse_model("(float[m, n] x) => (float[m, n] y) { y = Neg(x) }"))
    column = np.empty(2, object)
    column[:] = make_floats(1, 2, 3), make_floats(4, 5, 6)
    assert predictor({"x": column})["y"].tolist() == [[-1, -2, -3], [-4, -5, -6]]
    column[1] = make_floats(4)
    with pytest.raises(partita.InvalidArgument, match="column 'x' has rows of shapes"):
        predictor({"x": column})


def test_invalid_columns_raise():
    with pytest.raises(partita.InvalidArgument, match="no input 'z'"):
        Predictor(parse_model(CHAIN), inputs={"z": "signal"})
    with pytest.raises(partita.InvalidArgument, match=r"no column 'x'; it has \['id'\]"):
        Predictor(parse_model(CHAIN))({"id": make_floats(0)})
    sum_model = parse_model("(float[n] x) => (float[1] y) { y = ReduceSum(x) }")
    with pytest.raises(partita.InvalidArgument, match="but the batch has 2 rows"):
        Predictor(sum_model)({"x": make_floats(1, 2)})
