"""Calling operators with no graph."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from scipy import sparse

import partita
from partita import OrtValue, create_op, ops
from partita.provider import OpSupport
from tests.support.fake_providers import FakeBuffer, get_transfer_directions, make_fake_provider
from tests.support.models import NUMPY_TIER, make_floats

pytestmark = pytest.mark.filterwarnings("error::partita.FallbackWarning")

X = make_floats(3, 1, 4, 2)


def test_one_output_is_an_array_and_several_a_tuple():
    assert ops.Neg(X).tolist() == [-3, -1, -4, -2]
    values, indices = ops.TopK(X, np.array([2]), largest=0)
    assert (values.tolist(), indices.tolist()) == ([1, 2], [1, 3])
    image = X.reshape(1, 1, 4)
    assert ops.MaxPool(image, kernel_shape=[4]).tolist() == [[[4]]]
    assert ops.MaxPool(image, kernel_shape=[4], outputs=2)[1].tolist() == [[[2]]]
    for sizes in [1, 3], [1, 1, 2]:
        assert list(map(len, ops.Split(X, np.array(sizes)))) == sizes
    assert len(ops.Split(X, num_outputs=4)) == len(ops.Split(X, opset=13, outputs=4)) == 4


def test_opsets_resolve_and_defaults_apply():
    cube = np.zeros((1, 2, 2), np.float32)
    # Up to opset 12 Softmax flattens from axis 1; later it takes the last axis alone.
    probabilities = [ops.Softmax(cube, opset=opset).flat[0] for opset in (1, 12, 13, 17, 10**12)]
    assert probabilities == [0.25, 0.25, 0.5, 0.5, 0.5]
    assert ops.TopK(X, opset=9, k=1)[0] == [4]
    assert ops.LeakyRelu(make_floats(-100)) == pytest.approx(-1)


def test_other_domains():
    assert ops.Binarizer(X, threshold=2.5).tolist() == [1, 0, 1, 0]
    assert ops.QuickGelu(make_floats(2), domain="com.microsoft", alpha=0) == [1]
    identity = sparse.eye_array(4, dtype=np.float32)
    assert ops.SparseToDenseMatMul(identity, X[:, None], alpha=2).ravel().tolist() == [6, 2, 8, 4]
    assert {"Add", "Gelu", "Binarizer"} <= set(dir(ops))


def test_every_kind_of_input():
    for _ in range(2):  # The second call uses the fast path.
        assert ops.Clip(X, None, np.array(2, np.float32)).tolist() == [2, 1, 2, 2]
    assert ops.Mul(X.astype(np.float64), 0.1).tolist() == (X.astype(np.float64) * 0.1).tolist()
    assert [ops.Mul(X, n)[0] for n in (2, 3, 0.5, 1.5, np.float32(4))] == [6, 9, 1.5, 4.5, 12]
    assert ops.Reshape(X, [2, -1]).shape == (2, 2)
    assert ops.StringConcat(np.array(["a"]), "b").tolist() == ["ab"]
    assert ops.ConcatFromSequence(ops.SplitToSequence(X), axis=0).tolist() == X.tolist()
    assert ops.DictVectorizer({"b": 2.0}, string_vocabulary=["a", "b"]).tolist() == [[0, 2]]
    assert ops.Cast(X, to=np.int8).dtype == np.int8
    assert ops.ConstantOfShape([2], value=np.array([7])).tolist() == [7, 7]
    assert ops.Neg(OrtValue(X)).numpy()[0] == -3
    one, two = (onnx.parser.parse_graph(f"g () => (int64 y) {{ y = Constant<value_int={n}>() }}") for n in (1, 2))
    assert ops.If(False, then_branch=one, else_branch=two) == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Topk(X), "no operator 'Topk'; did you mean 'TopK'"),
        (lambda: create_op("Add", domain="x"), "no operator 'Add' in the domain 'x'"),
        (lambda: create_op("TopK", larges=0), "no attribute 'larges'; did you mean 'largest'"),
        (lambda: create_op("QuickGelu", alpah=1.0), "did you mean 'alpha'"),
        (lambda: create_op("SparseToDenseMatMul", transa=1), "did you mean 'transA'"),
        (lambda: create_op("ReduceSum", axes=[0]), "it is input 1, so pass it by position"),
        (lambda: create_op("TopK", axis=1.0), "'axis' of TopK .* is 1.0; expected an int"),
        (lambda: create_op("QuickGelu", alpha="1"), "expected a float"),
        (lambda: create_op("Transpose", perm=1), "is 1; expected a list of ints"),
        (lambda: create_op("Concat"), "requires the attribute 'axis'"),
        (lambda: create_op("Gelu", opset=19), r"opset is 19; expected 20\+"),
        (lambda: create_op("Add", outputs=2), "outputs is 2; expected 1 to 1"),
        (lambda: ops.Add(X), "requires input 1, 'B'"),
        (lambda: ops.Neg(X, X), "got 2 inputs; expected at most 1"),
        (lambda: ops.Add(X, X.astype(int)), "float32 and int64 must be one type"),
        (lambda: ops.Add(X.astype(int), 0.5), "not representable"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(partita.InvalidArgument, match=message):
        call()


def test_cache_key_distinguishes_attribute_types_and_values():
    assert ops.ArgMax(X, axis=0) == [2]
    with pytest.raises(partita.InvalidArgument):
        ops.ArgMax(X, axis=0.0)
    assert [ops.ConstantOfShape([1], value=make_floats(n))[0] for n in (1, 2)] == [1, 2]


def test_seed_restarts_per_call_but_not_for_bound_operator():
    first, again = (ops.RandomNormalLike(X, seed=1).tolist() for _ in range(2))
    bound = create_op("RandomNormalLike", seed=1)
    assert first == again == bound(X).tolist() != bound(X).tolist()


def test_threads_share_one_bound_operator_and_own_their_results():
    add = create_op("Add")
    inputs = [np.full([n % 5] * (1 + n % 2), n, ["f4", "i8"][n % 3 > 0]) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, list(pool.map(add, inputs, inputs)), strict=True):
            np.testing.assert_array_equal(y, 2 * x, strict=True)
    assert not np.shares_memory(ops.Identity(X), X)


@pytest.mark.parametrize(
    ("name", "shapes", "expected"),
    [("MatMul", [(256, 256)] * 2, 256), ("Conv", [(1, 32, 28, 28), (32, 32, 3, 3)], 288)],
)
def test_large_matmul_and_conv_are_compiled(name, shapes, expected):
    op, inputs = create_op(name), [np.ones(shape, np.float32) for shape in shapes]
    np.testing.assert_allclose(op(*inputs), expected, rtol=1e-5)
    assert op.placement(*inputs).tier == "compiled"


def test_device_arrays_run_on_their_provider_with_fallback():
    provider = make_fake_provider(supported_paths={"Neg"}, memory=True)
    options = partita.SessionOptions(providers=["CPUExecutionProvider", provider])
    device = provider().device
    x = FakeBuffer(X, device)
    negate = create_op("Neg", options=options)
    assert negate(x).array.tolist() == (-X).tolist()
    assert (negate.placement(x).provider, get_transfer_directions(provider)) == ("Fake", [])
    assert negate.placement(X).provider == "CPUExecutionProvider"
    result = ops.Add(OrtValue(x, device), X, options=options)
    assert (result.device, get_transfer_directions(provider)) == (device, ["down", "up"])
    assert result.numpy().tolist() == (2 * X).tolist()


def test_operator_that_only_another_provider_has():
    provider = make_fake_provider(
        supported_ops=lambda self: [OpSupport("vendor", "Twice", (1, None), ("float32",))],
        compile=lambda self, region: lambda inputs: [2 * inputs[0]],
    )
    assert ops.Twice(make_floats(4), options=partita.SessionOptions([provider])) == [8]


def test_bound_operator_evicts_sessions_beyond_its_limit(monkeypatch):
    monkeypatch.setattr("partita.eager.bound_op._MAX_SESSIONS", 2)
    negate = create_op("Neg", options=partita.SessionOptions([NUMPY_TIER]))
    for rank in 1, 2, 3, 1, 1:
        assert negate(np.ones([1] * rank, np.float32)).item() == -1
        assert len(negate._fast_paths) <= len(negate._sessions) <= 2
