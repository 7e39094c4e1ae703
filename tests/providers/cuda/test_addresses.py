"""Binding GPU memory by its address."""

import numpy as np

from partita import OrtValue
from tests.support.cuda.sessions import create_cuda_session
from tests.support.models import CHAIN, make_floats, parse_model


def test_binding_by_address_uses_caller_memory(gpu):
    session = create_cuda_session(parse_model(CHAIN))
    x, y = (OrtValue.ortvalue_from_numpy(make_floats(0, 0), session.devices[0]) for _ in range(2))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, [2], x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, [2], y.data_ptr())
    x.update_inplace(make_floats(1, 2))
    session.run_with_iobinding(binding)
    assert y.numpy().tolist() == [2, 4]
