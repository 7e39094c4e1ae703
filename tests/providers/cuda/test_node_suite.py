"""ONNX's node cases on the CUDA provider, and every kernel that they need through NVRTC."""

import random

import pytest

from partita.testing.node_cases import check_case, get_known_failure, load_cases
from tests.support import tiny_models
from tests.support.cuda.sessions import CUDA, create_cuda_session

_SHARD_COUNT = 16


def run_cases(names):
    """Check the cases, and return the number that used the GPU."""
    sessions = []

    def open_session(model):
        sessions.append(create_cuda_session(model))
        return sessions[-1]

    failures, gpu_case_count = {}, 0
    for name in names:
        try:
            check_case(load_cases()[name], open_session)
            gpu_case_count += any(record.provider == CUDA for record in sessions.pop().placement())
        except Exception as error:
            failures[name] = " ".join(str(error).split())[:300]
    assert failures == {}
    return gpu_case_count


def list_case_names():
    return [name for name in sorted(load_cases()) if not get_known_failure(name)]


def assert_compile_for_sm_90(emulator):
    nvrtc = pytest.importorskip("partita_cuda.driver.nvrtc")
    sources = {source for gpu in emulator() for source in gpu.sources}
    assert sources
    for source in sources:
        assert nvrtc.compile_kernel(source, "90").startswith(b"\x7fELF")


def test_sample_on_emulator(emulator):
    assert run_cases(random.Random(0).sample(list_case_names(), 50)) > 25
    assert_compile_for_sm_90(emulator)


@pytest.mark.full
@pytest.mark.parametrize("part", range(_SHARD_COUNT))
def test_all_on_the_emulator(emulator, part):
    assert run_cases(list_case_names()[part::_SHARD_COUNT]) > 50
    assert_compile_for_sm_90(emulator)


@pytest.mark.parametrize("part", range(_SHARD_COUNT))
def test_all_on_hardware(hardware, part):
    assert run_cases(list_case_names()[part::_SHARD_COUNT]) > 50


@pytest.mark.parametrize(
    "name",
    [
        "whisper_encoder",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("bert", "resnet", "llama_step")),
    ],
)
def test_model_kernels_compile(emulator, name):
    model, feeds = getattr(tiny_models, f"build_{name}")()
    create_cuda_session(model).run(None, feeds())
    assert_compile_for_sm_90(emulator)
