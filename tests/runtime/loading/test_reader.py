"""Graph structure and local functions."""

import pytest

import partita
from tests.support.models import CHAIN, index_by_node, make_floats, make_session, parse_model

FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def test_nodes_in_any_order():
    model = parse_model(CHAIN)
    model.graph.node.reverse()
    assert partita.InferenceSession(model).run(None, {"x": make_floats(2)})[0] == 4


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(x, ghost)", "uses 'ghost', which is undefined"),
        ('y = Constant<value_int = "one">()', "'value_int' has the wrong type"),
        ("a = Neg(x)", "uses 'y', which is undefined"),
        ("a = Add(x, y) y = Neg(a)", "has a cycle"),
        ("y = Neg(x) y = Abs(x)", "defines 'y', which already exists"),
        ("i = Cast<to = 7>(x) y = Add(x, i)", "float32 and int64 must be one type"),
    ],
)
def test_invalid_graphs(nodes, message):
    with pytest.raises(partita.InvalidGraph, match=message):
        make_session(f"(float[n] x) => (float[n] y) {{ {nodes} }}")


def test_missing_standard_opset_raises():
    model = parse_model(CHAIN)
    del model.opset_import[0]
    with pytest.raises(partita.InvalidGraph, match=r"needs an ai\.onnx opset"):
        partita.InferenceSession(model)


def test_nodes_with_one_name_or_none_get_distinct_paths():
    session = make_session("(float[n] x) => (float[n] y) { [n] a = Neg(x) [n] b = Abs(a) y = Exp(b) }")
    assert [record.node for record in session.placement()] == ["n", "n#1", "Exp#2"]


def test_nested_functions_bind_attributes_and_defaults():
    session = make_session(f"""(float[n] x) => (float[n] y) {{
            [once] a = local.Scale(x)
            [twice] y = local.Twice<k = 10.0>(a)
        }}
        {FUNCTION} Scale <factor: float = 2.0> (p) => (q) {{
            [c] c = Constant<value_float: float = @factor>()
            [product] q = Mul(p, c)
        }}
        {FUNCTION} Twice <k> (p) => (q) {{
            [one] t = local.Scale<factor: float = @k>(p)
            [two] q = local.Scale<factor: float = @k>(t)
        }}""")
    assert session.run(None, {"x": make_floats(3)})[0] == 600
    status = index_by_node(session.placement(), "status")
    assert status["twice"] == status["twice/one"] == "expanded"
    assert status["once/product"] == status["twice/two/product"] == "placed"


def test_function_input_may_be_omitted():
    session = make_session(f"""(float[n] x) => (float[n] y) {{ y = local.Bound(x) }}
        {FUNCTION} Bound (p, most) => (q) {{
            least = Constant<value_float = 0.0>()
            q = Clip(p, least, most)
        }}""")
    assert session.run(None, {"x": make_floats(-1, 9)})[0].tolist() == [0, 9]


def test_recursive_function_is_rejected():
    with pytest.raises(partita.InvalidGraph, match="nest more than"):
        make_session(f"""(float[n] x) => (float[n] y) {{ y = local.Again(x) }}
            {FUNCTION} Again (p) => (q) {{ q = local.Again(p) }}""")
