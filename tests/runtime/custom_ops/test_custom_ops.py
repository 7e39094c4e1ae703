"""Operators written in Python."""

import json
import traceback

import numpy as np
import onnx
import pytest
from scipy import sparse

import partita
from partita import custom_op, ops
from partita_tools.cli import main
from tests.support.fake_providers import FakeBuffer, get_transfer_directions, make_fake_provider
from tests.support.models import index_by_node, make_floats, parse_model

pytestmark = pytest.mark.filterwarnings("error::partita.FallbackWarning")

ONE_NODE = "(float[n] x) => (float[n] y) { [mine] y = local.Op(x) }"


def create_custom_session(model, *operators, providers=None):
    options = partita.SessionOptions(providers)
    options.register_custom_op(*operators)
    return partita.InferenceSession(parse_model(model) if isinstance(model, str) else model, options)


def define_op(function, **keywords):
    return custom_op("local", "Op", **keywords)(function)


@custom_op("local", "Add")
def add(a, b):
    return ops.Add(a, b, opset=14)


@custom_op("local", "TopK")
def top_k(x, k, *, largest):
    return ops.TopK(x, k, opset=11, largest=largest)


@custom_op("local", "GRU")
class Gru:
    def __init__(self, **attributes):
        self.gru = partita.create_op("GRU", opset=14, **attributes)

    def __call__(self, *inputs):
        return self.gru(*inputs)


@pytest.mark.parametrize(
    "text",
    [
        "(float[3, 2] a, float[2] b) => (y) { y = DOMAIN.Add(a, b) }",
        "(float[10] x) => (v, i) <int64[1] k = {2}> { v, i = DOMAIN.TopK<largest=0>(x, k) }",
        """(float[4, 3, 5] x, float[2, 6, 5] w, float[2, 6, 2] r, float[2, 12] b, float[2, 3, 2] h)
            => (y, last) {
            y, last = DOMAIN.GRU<hidden_size=2, direction="bidirectional",
                activations=["LeakyRelu", "Tanh", "Sigmoid", "ScaledTanh"],
                activation_alpha=[0.5, 2.0], activation_beta=[1.5]>(x, w, r, b, "", h)
        }""",
    ],
    ids=["Add", "TopK", "GRU"],
)
def test_custom_operators_match_the_nodes_that_they_call(text):
    built_in = partita.InferenceSession(parse_model(text.replace("DOMAIN.", "")))
    custom = create_custom_session(text.replace("DOMAIN", "local"), add, top_k, Gru)
    random = np.random.default_rng(0)
    feeds = {a.name: random.standard_normal(a.shape, np.float32) for a in custom.get_inputs()}
    for actual, expected in zip(custom.run(None, feeds), built_in.run(None, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-6, strict=True)
    [record] = custom.placement()
    assert (record.provider, record.tier) == ("CPUExecutionProvider", "custom")


@pytest.mark.parametrize("source", ["rule", "model", "first run"])
def test_nodes_downstream_compile(source):
    calls = []
    rule = (lambda x: (np.float64, x.shape)) if source == "rule" else None
    widen = define_op(lambda x: calls.append(x) or x.astype(np.float64), infer=rule)
    declared = "<double[n] t>" if source == "model" else ""
    text = f"(float[n] x) => (y) {declared} {{ [mine] t = local.Op(x) [after] y = Neg(t) }}"
    session = create_custom_session(text, widen)
    initial_tier = session.placement()[1].tier
    for size in 1, 2, 3:
        [y] = session.run(None, {"x": np.ones(size, np.float32)})
        np.testing.assert_array_equal(y, -np.ones(size), strict=True)
    assert initial_tier == ("numpy" if source == "first run" else "compiled")
    assert index_by_node(session.placement(), "tier") == {"mine": "custom", "after": "compiled"}
    assert session.placement()[1].refusals == {}
    assert len(calls) == 3


def test_instance_keeps_its_state_and_its_buffers():
    @define_op
    class Counter:
        def __init__(self, step=1):
            self.running_sum, self.step = make_floats(0), step

        def __call__(self):
            self.running_sum += self.step
            return self.running_sum

    text = "() => (a, y) { a = local.Op() b = local.Op<step=10>() y = Neg(b) }"
    session = create_custom_session(text, Counter)
    assert [session.run(None, {}) for _ in range(3)] == [[1, -10], [2, -20], [3, -30]]
    assert create_custom_session(text, Counter).run(None, {}) == [1, -10]


def test_optional_and_variadic_inputs_strings_and_outputs():
    @define_op
    def join(first, second=None, *rest, separator, output_count):
        words = [x.item() for x in (first, second, *rest) if x is not None]
        return np.array([separator.join(words)]), None, np.array(output_count)

    text = """(string[1] a, string[1] b) => (string[1] one, string[1] three, int64 count) {
        one = local.Op<separator="-">(a)
        three, "", count = local.Op<separator="+">(a, "", b, b)
    }"""
    one, three, count = create_custom_session(text, join).run(None, {"a": ["a"], "b": ["b"]})
    assert (one.tolist(), three.tolist(), three.dtype, count) == (["a"], ["a+b+b"], object, 3)


def test_opset_selects_version():
    versions = define_op(lambda x: x + 2, since=2), define_op(lambda x: x + 4, since=4, until=5)
    model = parse_model(ONE_NODE)
    for opset, expected in (2, 2), (3, 2), (5, 4):
        model.opset_import[1].version = opset
        assert create_custom_session(model, *versions).run(None, {"x": make_floats(0)}) == [expected]
    model.opset_import[1].version = 1
    with pytest.raises(partita.UnsupportedNode, match=r"no custom local\.Op .* for opset 1"):
        create_custom_session(model, *versions)


def test_subgraphs_in_and_around_custom_nodes():
    @define_op
    def twice(x, *, body):
        return body(body(x))

    text = """(float[1] x, float[1] step, bool flag) => (y) {
        [if] y = If(flag) <
            then_branch = a () => (float[1] t) {
                [mine] t = local.Op<body = g (float[1] v) => (float[1] w) {
                    [add] w = Add(v, step)
                }>(x)
            },
            else_branch = b () => (float[1] e) { e = Neg(x) }>
    }"""
    session = create_custom_session(text, twice)
    assert session.run(None, {"x": make_floats(1), "step": make_floats(5), "flag": True}) == [11]
    assert index_by_node(session.placement(), "tier")["if/then_branch/mine/body/add"] == "compiled"


def test_dtype_observed_in_branch_propagates_downstream():
    text = """(float[1] x) => (y) {
        [same] flag = Equal(x, x)
        t = If(flag) <then_branch = a () => (u) { u = local.Op(x) },
                      else_branch = b () => (v) { v = local.Op(x) }>
        [after] y = Neg(t)
    }"""
    session = create_custom_session(text, define_op(lambda x: 2 * x))
    assert [session.run(None, {"x": make_floats(n)}) for n in (1, 2)] == [[-2], [-4]]
    assert index_by_node(session.placement(), "tier")["after"] == "compiled"


def test_implementation_for_a_provider():
    provider = make_fake_provider(memory=True)
    on_host = define_op(lambda x, w: x + w)
    on_device = define_op(lambda x, w: FakeBuffer(x.array * w.array, x.device), provider="Fake")
    text = "(float[1] x) => (y) <float[1] w = {3}> { a = Neg(x) b = local.Op(a, w) y = Abs(b) }"
    session = create_custom_session(text, on_host, on_device, providers=[provider])
    assert session.run(None, {"x": make_floats(2)}) == [6]
    assert get_transfer_directions(provider).count("down") == 1
    assert (session.placement()[1].provider, session.placement()[1].tier) == ("Fake", "custom")
    assert create_custom_session(text, on_host, on_device).run(None, {"x": make_floats(2)}) == [1]
    assert create_custom_session(text, on_host, providers=[provider]).run(None, {"x": make_floats(2)}) == [1]


def test_built_in_operator_can_be_replaced_for_one_session():
    text = "(float[1] x) => (y) <float[1] w = {3}> { a = Neg(w) y = Add(x, a) }"
    scaled_neg = custom_op("", "Neg")(lambda x: 10 * ops.Neg(x))
    assert create_custom_session(text, scaled_neg).run(None, {"x": make_floats(0)}) == [-30]
    assert create_custom_session(text).run(None, {"x": make_floats(0)}) == [-3]


@pytest.mark.parametrize("keeps_sparse", [False, True])
def test_sparse_inputs(keeps_sparse):
    is_sparse = define_op(lambda x: np.array(isinstance(x, partita.SparseTensor)), sparse=keeps_sparse)
    session = create_custom_session("(sparse_tensor(double[2, 2]) x) => (y) { y = local.Op(x) }", is_sparse)
    assert session.run(None, {"x": sparse.eye_array(2)}) == [keeps_sparse]


def test_exception_names_the_node_and_keeps_the_traceback():
    @define_op
    def broken(x):
        return {}["key"]

    with pytest.raises(partita.NodeFailed, match=r"'mine'.*float32\[1\].*KeyError") as caught:
        create_custom_session(ONE_NODE, broken).run(None, {"x": make_floats(1)})
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "broken"


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (
            define_op(lambda x: x.astype(int)),
            r"custom_ops.py:\d+\) returned int64\[1\] .* expected float32",
        ),
        (define_op(lambda x: [1.0]), "returned sequence of 1"),
        (define_op(lambda x: None), "returned none"),
        (define_op(lambda x: ()), "returned 0 outputs; expected 1"),
        (define_op(lambda x: x, infer=lambda x: (x.dtype, [2])), r"expected float32\[2\]"),
        (define_op(lambda x: x, infer=lambda x: 1 / 0), "rule failed: ZeroDivisionError"),
        (define_op(lambda x: np.negative(x, out=x)), "read-only"),
        (define_op(lambda x: ops.Concat(x)), "requires the attribute 'axis'"),
        (define_op(lambda x, *, k: x), "missing a required .*'k'"),
    ],
)
def test_errors_name_the_node(operator, message):
    with pytest.raises(partita.PartitaError, match=f"'mine'.*{message}"):
        create_custom_session(ONE_NODE, operator).run(None, {"x": make_floats(1)})


def test_registration_validates_operators():
    options = partita.SessionOptions()
    options.register_custom_op(add, add)
    with pytest.raises(partita.InvalidArgument, match="not marked"):
        options.register_custom_op(len)
    with pytest.raises(partita.InvalidArgument, match="already registered"):
        options.register_custom_op(custom_op("local", "Add")(lambda a, b: a))
    assert ops.Add(make_floats(1), make_floats(2), domain="local", options=options) == [3]


def test_command_line_loads_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_model(ONE_NODE), "model.onnx")
    (tmp_path / "mine.py").write_text(
        "import partita\n@partita.custom_op('local', 'Op')\ndef seven(x):\n    return x * 0 + 7\n"
    )
    assert main(["run", "model.onnx", "--custom-ops", "mine.py", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["first"] == [7]
    assert main(["explain", "model.onnx", "--custom-ops", "mine.py"]) == 0
    assert "CPUExecutionProvider.custom" in capsys.readouterr().out
    (tmp_path / "mine.py").write_text("1 / 0")
    assert main(["run", "model.onnx", "--custom-ops", "mine.py"]) == 1
    assert "'mine.py' raised ZeroDivisionError" in capsys.readouterr().err
