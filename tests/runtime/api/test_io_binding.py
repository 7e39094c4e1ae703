"""`OrtValue` and `IOBinding`: values that stay on a device."""

import numpy as np
import pytest

import partita
from partita import OrtValue
from tests.support.fake_providers import get_transfer_directions, make_fake_provider
from tests.support.models import CHAIN, make_floats, make_session


def test_host_value_wraps_its_array():
    array = make_floats(1, 2)
    value = OrtValue.ortvalue_from_numpy(array)
    assert (value.shape(), value.data_type(), value.device_name()) == ([2], "tensor(float)", "cpu")
    value.update_inplace(make_floats(3, 4))
    assert array.tolist() == np.from_dlpack(value).tolist() == [3, 4]
    assert make_session(CHAIN).run(None, {"x": value})[0].tolist() == [6, 8]
    with pytest.raises(partita.InvalidArgument, match=r"cannot store float32\[1\] in .*32\[2\]"):
        value.update_inplace(make_floats(1))
    with pytest.raises(partita.InvalidArgument, match="device_type is 'abacus'"):
        OrtValue.ortvalue_from_numpy(array, "abacus")


def test_result_reused_as_input_stays_on_device():
    provider = make_fake_provider(memory=True)
    session = make_session(CHAIN, [provider])
    value = OrtValue.ortvalue_from_numpy(make_floats(1))
    for _ in range(3):
        [value] = session.run_with_ort_values(None, {"x": value})
    assert (value.device_name(), get_transfer_directions(provider)) == ("fake", ["up"])
    assert value.numpy() == 8
    assert session.run(None, {"x": value.buffer}) == [16]  # The device's own array type.
    assert make_session(CHAIN).run(None, {"x": value}) == [16]  # A session without the device.


def test_device_input_is_validated():
    session = make_session(CHAIN, [make_fake_provider(memory=True)])
    value = OrtValue.ortvalue_from_numpy(np.zeros(2), session.devices[0])
    with pytest.raises(partita.InvalidArgument, match=r"expects float32\[n\] but got float64\[2\]"):
        session.run(None, {"x": value})


@pytest.mark.parametrize("operator", ["Identity", "Transpose"])
def test_device_results_do_not_alias(operator):
    session = make_session(f"(float[n] x) => (float[n] y) {{ y = {operator}(x) }}", [make_fake_provider(memory=True)])
    feed = OrtValue.ortvalue_from_numpy(make_floats(1), session.devices[0])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", feed)
    binding.bind_output("y", "fake")
    session.run_with_iobinding(binding)
    results = binding.get_outputs() + session.run_with_ort_values(["y", "y"], {"x": feed})
    feed.update_inplace(make_floats(9))
    for result in results:
        assert result.numpy() == 1
        result.update_inplace(make_floats(9))


@pytest.mark.parametrize("supported_paths", [None, {"first"}, set()])
def test_outputs_are_on_bound_devices(supported_paths):
    session = make_session(CHAIN, [make_fake_provider(supported_paths=supported_paths, memory=True)])
    binding = session.io_binding()
    binding.bind_cpu_input("x", make_floats(2))
    binding.bind_output("y", "fake")
    binding.bind_output("a")
    session.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == ["fake", "cpu"]
    assert binding.copy_outputs_to_cpu() == [4, -2]


@pytest.mark.parametrize("on_device", [False, True])
def test_one_value_can_be_both_input_and_output(on_device):
    session = make_session(CHAIN, [make_fake_provider(memory=True)])
    device = session.devices[0] if on_device else "cpu"
    state = OrtValue.ortvalue_from_shape_and_type([2], np.float32, device)
    state.update_inplace(make_floats(1, 2))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert binding.get_outputs() == [state]
    assert state.numpy().tolist() == [4, 8]


def test_incomplete_binding_raises():
    session = make_session(CHAIN)
    binding = session.io_binding()
    with pytest.raises(partita.InvalidArgument, match="call run_with_iobinding first"):
        binding.get_outputs()
    with pytest.raises(partita.InvalidArgument, match="call bind_output first"):
        session.run_with_iobinding(binding)
    binding.bind_output("y")
    with pytest.raises(partita.InvalidArgument, match=r"\['x'\] are missing"):
        session.run_with_iobinding(binding)
