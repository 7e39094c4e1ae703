"""Whole models: placement, results, graphs, and memory that stays on the device."""

import numpy as np
import pytest

import partita
from partita_cuda.gpu import ConvolutionProblem, MatmulProblem
from tests.support import tiny_models
from tests.support.cuda.sessions import CUDA, assert_all_on_gpu, assert_matches_numpy, create_cuda_session
from tests.support.nodes import NUMPY_TIER, assert_outputs_match

MODELS = {
    "bert": [{}, {"batch": 1, "length": 5}, {"batch": 3, "length": 80}],
    "resnet": [{}, {"batch": 1, "height": 50}],
    "whisper_encoder": [{}],
    "llama_step": [{}, {"length": 1, "past": 40}, {"length": 9, "past": 0}],
}


def assert_one_cuda_region(model):
    records = [record for record in partita.plan_placement(model, [CUDA]) if record.provider]
    assert {(record.provider, record.region) for record in records} == {(CUDA, 0)}


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_is_planned_as_one_region(name):
    assert_one_cuda_region(getattr(tiny_models, f"build_{name}")().model)


@pytest.mark.full
def test_minilm_is_one_region():
    from huggingface_hub import hf_hub_download

    assert_one_cuda_region(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def test_supported_ops_needs_no_gpu():
    assert len({row.op_type for row in partita.supported_ops(CUDA) if row.tier == "compiled"}) > 120


@pytest.mark.parametrize("name", MODELS)
def test_results_match_the_numpy_tier(gpu, gemm_backend, name):
    model, feeds = getattr(tiny_models, f"build_{name}")()
    assert_all_on_gpu(assert_matches_numpy(model, [feeds(**sizes) for sizes in MODELS[name]]))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"use_tf32": "1"}, 2e-2), ({"precision": "float16"}, 2e-2), ({"precision": "bfloat16"}, 0.1)],
    ids=["tf32", "float16", "bfloat16"],
)
def test_lower_precisions_are_close(gpu, gemm_backend, options, tolerance):
    model, feeds = tiny_models.build_whisper_encoder(layer_count=1)
    assert_all_on_gpu(assert_matches_numpy(model, [feeds()], tolerance, **options))


@pytest.mark.parametrize("gemm_backend", ["libraries"], indirect=True)
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_libraries_receive_requested_precision(emulator, gemm_backend, precision):
    model, feeds = tiny_models.build_whisper_encoder(layer_count=1)
    create_cuda_session(model, precision).run(None, feeds())
    [problems] = [gpu.problems for gpu in emulator()]
    assert {type(problem) for problem in problems} == {MatmulProblem, ConvolutionProblem}
    assert {(p.dtype.name, p.allows_tf32) for p in problems} == {(precision, False)}


def decode_tokens(session, feeds, steps):
    """Return the last logits and caches. Each step receives the previous step's caches without a transfer."""
    names, past = [arg.name for arg in session.get_inputs()[3:]], None
    for step in range(steps):
        inputs = feeds(batch=5, length=1, past=40 + step, seed=step)
        inputs.update(zip(names, past or (), strict=False))
        logits, *past = session.run_with_ort_values(None, inputs)
    return logits, past


def test_decoder_caches_stay_on_device(gpu, gemm_backend):
    model, feeds = tiny_models.build_llama_step(layer_count=1)
    logits, past = decode_tokens(create_cuda_session(model), feeds, 6)
    expected, _ = decode_tokens(partita.InferenceSession(model, providers=NUMPY_TIER), feeds, 6)
    assert {value.device_name() for value in (logits, *past)} == {"cuda"}
    assert_outputs_match([logits.numpy()], [expected.numpy()], 1e-4)


def test_new_lengths_replay_graph_without_compiling(emulator, gemm_backend):
    model, feeds = tiny_models.build_llama_step(layer_count=1)
    session = create_cuda_session(model)
    decode_tokens(session, feeds, 1)
    [gpu] = emulator()
    source_count = len(gpu.sources)
    decode_tokens(session, feeds, 10)
    assert (len(gpu.sources), gpu.capture_count, gpu.replay_count, gpu.download_count) == (
        source_count,
        1,
        10,
        0,
    )


def test_later_runs_do_not_overwrite_results(gpu):
    model, feeds = tiny_models.build_bert(layer_count=1)
    session = create_cuda_session(model)
    results = [session.run_with_ort_values(None, feeds(seed=seed))[0] for seed in range(4)]
    for seed, value in enumerate(results):
        np.testing.assert_array_equal(value.numpy(), session.run(None, feeds(seed=seed))[0])
