"""Other libraries' device arrays, streams and threads. These need a real device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import partita
from tests.support import tiny_models
from tests.support.cuda.sessions import create_cuda_session
from tests.support.models import parse_model

pytestmark = pytest.mark.usefixtures("hardware")
DOUBLE = parse_model("(float[m, n] x) => (float[] y) { y = Add(x, x) }")


def test_cupy_inputs_and_outputs_are_zero_copy():
    import cupy

    session, x = create_cuda_session(DOUBLE), cupy.arange(12, dtype=np.float32).reshape(3, 4)
    assert session.devices[0].adopt(x) is x
    for array in (x, x.T, x.ravel()[1:7].reshape(2, 3)):
        [y] = session.run_with_ort_values(None, {"x": array})
        result = cupy.from_dlpack(y)
        assert result.data.ptr == y.buffer.data.ptr
        np.testing.assert_array_equal(result.get(), 2 * array.get())


def test_run_waits_for_torch_tensor_stream():
    torch = pytest.importorskip("torch")
    session = create_cuda_session(DOUBLE)
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in range(1, 5):
            x = torch.zeros(64, 64, device="cuda")
            torch.cuda._sleep(50_000_000)
            x += value
            assert (session.run(None, {"x": x})[0] == 2 * value).all()
    assert session.devices[0].adopt(x).data.ptr == x.data_ptr()


def test_io_binding_writes_to_device_value():
    session, x = create_cuda_session(DOUBLE), np.ones((2, 3), np.float32)
    target = partita.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, "cuda")
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", partita.OrtValue.ortvalue_from_numpy(x, "cuda"))
    binding.bind_ortvalue_output("y", target)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(target.numpy(), 2 * x)


def test_threads_with_separate_streams():
    import cupy

    model, feeds = tiny_models.build_bert()
    session = create_cuda_session(model)

    def run_on_new_stream(seed):
        with cupy.cuda.Stream(non_blocking=True):
            return session.run(None, feeds(length=5 + seed % 7, seed=seed))[0]

    with ThreadPoolExecutor(4) as pool:
        for seed, actual in enumerate(list(pool.map(run_on_new_stream, range(60)))):
            np.testing.assert_array_equal(actual, run_on_new_stream(seed))


def test_copies_larger_than_the_staging_ring():
    x = np.random.default_rng(0).random((3000, 3001), np.float32)
    np.testing.assert_array_equal(create_cuda_session(DOUBLE).run(None, {"x": x})[0], 2 * x)
