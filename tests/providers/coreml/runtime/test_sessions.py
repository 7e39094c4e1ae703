"""Sessions: fallback, precision, options, caching and threads."""

import errno
import gc
import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import partita
from partita_coreml.provider import CoreMLProvider
from partita_coreml.runtime import model_cache, runner
from partita_coreml.runtime.framework import Framework
from tests.support.coreml.sessions import (
    COREML,
    assert_matches_reference,
    create_coreml_session,
    get_region_providers,
    run_reference,
)
from tests.support.graphs import GraphBuilder
from tests.support.models import parse_model
from tests.support.nodes import assert_outputs_match, make_floats, make_normal

CPU = "CPUExecutionProvider"
FEEDS = {"x": make_normal(2, 4)}


def build_model(seed=0):
    graph = GraphBuilder(seed=seed)
    return graph.build_model(graph.Tanh(graph.MatMul(graph.add_input("x", ["n", 4]), graph.add_weight(4, 4))))


def list_suffixes(directory):
    return sorted(path.suffix for path in directory.iterdir())


def test_core_ml_regions_mix_with_the_cpu(framework):
    graph = GraphBuilder()
    hidden = graph.Asinh(graph.Relu(graph.MatMul(graph.add_input("x", ["n", 4]), graph.add_weight(4, 4))))
    model = graph.build_model(graph.Neg(graph.Asinh(graph.Softmax(graph.Gemm(hidden, graph.add_weight(4, 3))))))
    records = assert_matches_reference(model, FEEDS, framework, allow_fallback=True).placement()
    assert get_region_providers(records) == [COREML, CPU, COREML, CPU]
    assert "too little work" in records[-1].refusals[COREML]
    assert len(framework.feeds) == 2


def _raise_error(*_):
    raise RuntimeError("injected failure")


def _predict_with_error(package, feeds):
    return {name: result + 0.01 for name, result in package.predict(feeds).items()}


@pytest.mark.parametrize(
    ("stage", "fault", "cause"),
    [
        ("compile_model", _raise_error, "injected failure"),
        ("load_model", _raise_error, "injected failure"),
        ("predict", _raise_error, "injected failure"),
        ("predict", _predict_with_error, "first prediction of .* is incorrect: .* where the CPU has"),
    ],
)
def test_failure_falls_back_unless_disabled(framework, stage, fault, cause):
    setattr(framework, stage, fault)
    session = create_coreml_session(build_model(), framework)
    with pytest.warns(partita.FallbackWarning, match=cause):
        assert_outputs_match(session.run(None, FEEDS), run_reference(build_model(), FEEDS))
    assert get_region_providers(session.placement()) == [CPU]
    with pytest.raises(partita.ProviderError, match=cause):
        create_coreml_session(build_model(), framework, allow_fallback=False).run(None, FEEDS)


def test_float16_only_on_request(framework):
    square = parse_model("(float[1] x) => (float[1] y) { y = Mul(x, x) }")
    assert_matches_reference(square, {"x": make_floats(300)}, framework)
    assert_matches_reference(square, {"x": make_floats(300)}, framework, precision="bfloat16")
    assert not any("fp16" in str(package.main) for package in framework.packages)
    assert_matches_reference(build_model(), FEEDS, framework, 1e-2, precision="float16")
    assert "fp16" in str(framework.packages[-1].main)
    with pytest.warns(partita.FallbackWarning, match="inf where the CPU has 90000"):
        create_coreml_session(square, framework, precision="float16").run(None, {"x": make_floats(300)})


def test_float32_min_mask_is_clamped_in_float16(framework):
    graph = GraphBuilder()
    model = graph.build_model(graph.Softmax(graph.Mul(graph.add_input("x", [3]), np.finfo(np.float32).min)))
    assert_matches_reference(model, {"x": make_floats(0, 0, 1)}, framework, 1e-3, precision="float16")


def test_models_are_cached_by_content(framework, tmp_path):
    options = {"ModelCacheDirectory": tmp_path / "models", "MLComputeUnits": "CPUOnly"}
    for seed, compiled in (0, 1), (0, 1), (1, 2):
        assert_matches_reference(build_model(seed), FEEDS, framework, provider_options=options)
        assert framework.compile_count == compiled
    assert list_suffixes(tmp_path / "models") == [".mlmodelc"] * 2
    assert framework.compute_units == "CPUOnly"


def test_corrupt_model_is_recompiled(framework, tmp_path):
    assert_matches_reference(build_model(), FEEDS, framework)
    [package] = tmp_path.glob("cache/coreml/*/model.mlpackage")
    shutil.rmtree(package)
    assert_matches_reference(build_model(), FEEDS, framework)
    assert framework.compile_count == 2


def test_consecutive_cache_misses_fall_back_to_cpu(framework, monkeypatch):
    monkeypatch.setattr(runner, "MAX_CONSECUTIVE_MISSES", 2)
    session = create_coreml_session(build_model(), framework)
    for rows in 1, 2, 1, 3, 4, 5, 6:
        assert len(session.run(None, {"x": make_normal(rows, 4)})[0]) == rows
    assert len(framework.packages) == 4
    assert all("consecutive calls" in str(record.refusals) for record in session.placement())


def test_both_caches_are_bounded(framework, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_SPECIALIZATIONS", 2)
    monkeypatch.setattr(model_cache, "MAX_BYTES", 1)
    (tmp_path / "models" / "mine.mlmodelc").mkdir(parents=True)
    session = create_coreml_session(build_model(), framework, {"ModelCacheDirectory": tmp_path / "models"})
    for rows in 1, 2, 1, 3, 1, 2:
        session.run(None, {"x": make_normal(rows, 4)})
    assert [package.main.inputs["input_0"].shape[0] for package in framework.packages] == [1, 2, 3, 2]
    assert list_suffixes(tmp_path / "models") == [".mlmodelc"] * 2
    assert (tmp_path / "models" / "mine.mlmodelc").exists()


def test_temporary_files_are_removed(framework, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    session = assert_matches_reference(build_model(), FEEDS, framework, allow_fallback=True)
    framework.compile_model = _raise_error
    with pytest.warns(partita.FallbackWarning):
        session.run(None, {"x": make_normal(5, 4)})
    assert list_suffixes(tmp_path / "temporary") == []
    assert list_suffixes(tmp_path / "cache" / "coreml") == [".mlmodelc"]


@pytest.mark.parametrize("fault", ["no home", "full disk"])
def test_unusable_cache_falls_back_to_temporary_directory(fault, framework, tmp_path, monkeypatch):
    def compile_outside_cache(package, compiled, original=framework.compile_model):
        if compiled.is_relative_to(tmp_path / "cache"):
            raise OSError(errno.ENOSPC, "No space left on device")
        original(package, compiled)

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    if fault == "no home":
        monkeypatch.setattr("partita.utils.paths.get_cache_root", lambda: None)
    else:
        framework.compile_model = compile_outside_cache
    session = assert_matches_reference(build_model(), FEEDS, framework)
    assert len(list(tmp_path.glob("temporary/*/*.mlmodelc"))) == 1
    del session
    gc.collect()
    assert list_suffixes(tmp_path / "temporary") == []


def test_threads_share_one_model_and_its_buffers(framework):
    session = create_coreml_session(build_model(), framework, allow_fallback=False)
    batches = [{"x": make_normal(2, 4, seed=seed)} for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feeds: session.run(None, feeds), batches))
    for feeds, result in zip(batches, results, strict=True):
        assert_outputs_match(result, run_reference(build_model(), feeds))
    assert framework.compile_count == 1
    assert len({id(feeds["input_0"]) for feeds in framework.feeds}) == 1


def test_options():
    with pytest.raises(partita.InvalidArgument, match=r"is 'GPU'; expected one of .*CPUAndNeuralEngine"):
        CoreMLProvider({"MLComputeUnits": "GPU"})
    static = [(CoreMLProvider, {"RequireStaticInputShapes": "1"})]
    assert get_region_providers(partita.plan_placement(build_model(), static)) == [CPU]
    assert get_region_providers(partita.plan_placement(build_model(), static, {"x": [2, 4]})) == [COREML]


@pytest.mark.parametrize(
    ("system", "version", "reason"),
    [("linux", "", "needs macOS, and this is linux"), ("darwin", "12.7", "macOS 13 or later")],
)
def test_unavailable_reason(monkeypatch, system, version, reason):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(platform, "mac_ver", lambda: (version, (), ""))
    assert reason in Framework().get_unavailability_reason()


def test_support_queries_do_not_import_coremltools():
    code = """if True:
        import sys, onnx, partita
        from partita_coreml.provider import CoreMLProvider
        CoreMLProvider().absence()
        assert "partita_coreml.builders" not in sys.modules
        assert partita.supported_ops(CoreMLProvider)
        [record] = partita.plan_placement(sys.stdin.buffer.read(), [CoreMLProvider])
        assert record.provider == CoreMLProvider.name and "coremltools" not in sys.modules
    """
    model = parse_model("(float[1] x) => (float[1] y) { y = Relu(x) }").SerializeToString()
    process = subprocess.run([sys.executable, "-c", code], input=model, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
