"""Direct calls and custom operators on CUDA arrays."""

import partita
from partita import OrtValue, ops
from tests.support.cuda.sessions import CUDA
from tests.support.models import make_floats, parse_model


def test_device_arrays_stay_on_the_device(gpu):
    x = OrtValue.ortvalue_from_numpy(make_floats(3, 1, 3), "cuda")
    add = partita.create_op("Add")
    assert add.placement(x, x).provider == CUDA
    for result, expected in (add(x, x), [6, 2, 6]), (ops.Unique(x), [1, 3]):
        assert (result.device_name(), result.numpy().tolist()) == ("cuda", expected)


def test_cuda_custom_operator_calls_built_in_operators(gpu):
    @partita.custom_op("local", "Square", provider=CUDA)
    def square(x):
        return ops.Mul(x, x)

    options = partita.SessionOptions([CUDA], allow_fallback=False, custom_ops=(square,))
    model = parse_model("(float[2] x) => (float[2] y) { y = local.Square(x) }")
    [y] = partita.InferenceSession(model, options).run(None, {"x": make_floats(2, 3)})
    assert y.tolist() == [4, 9]
