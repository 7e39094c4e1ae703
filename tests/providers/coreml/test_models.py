"""Entire models form one region, with the fake framework and on macOS."""

import sys

import numpy as np
import pytest

import partita
from partita.api.offline_planning import simplify_model
from partita.loading.model import load_model
from partita_coreml.export import export_model
from partita_coreml.provider import CoreMLProvider
from partita_coreml.runtime.framework import Framework
from tests.support.coreml.mil_evaluator import PackageEvaluator
from tests.support.coreml.sessions import COREML, assert_matches_reference, get_region_providers, run_reference
from tests.support.graphs import GraphBuilder
from tests.support.nodes import assert_outputs_match, make_normal
from tests.support.tiny_models import TINY_MODELS

requires_macos = pytest.mark.skipif(sys.platform != "darwin", reason="only macOS can predict")


def assert_export_matches(model, feeds, path):
    shapes = {name: array.shape for name, array in feeds.items()}
    loaded = load_model(model)
    features = export_model(simplify_model(loaded, shapes), [arg.name for arg in loaded.outputs], path)
    inputs = {item.name: feeds[item.onnx_name].astype(item.dtype) for item in features if item.role == "input"}
    results = PackageEvaluator(path).predict(inputs)
    actual = [results[feature.name] for feature in features if feature.role == "output"]
    assert_outputs_match(actual, run_reference(model, feeds), 1e-4)


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_model_is_one_region(framework, name):
    model, feeds = TINY_MODELS[name](layer_count=1)
    assert get_region_providers(partita.plan_placement(model, [CoreMLProvider])) == [COREML]
    assert get_region_providers(assert_matches_reference(model, feeds(), framework, 1e-4).placement()) == [COREML]


@pytest.mark.parametrize("name", ["bert", "resnet", "whisper_encoder"])
def test_tiny_model_exports(name, tmp_path):
    model, feeds = TINY_MODELS[name](layer_count=1)
    assert_export_matches(model, feeds(), tmp_path / "model.mlpackage")


def test_decoder_with_empty_kv_cache(framework):
    model, feeds = TINY_MODELS["llama_step"](layer_count=1)
    assert_matches_reference(model, feeds(past=0), framework, 1e-4)


@pytest.mark.full
def test_minilm_is_one_region_and_exports(tmp_path):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert get_region_providers(partita.plan_placement(path, [COREML])) == [COREML]
    ids = np.array([[101, 7592, 2088, 102, 0, 0]])
    feeds = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
    assert_export_matches(path, feeds, tmp_path / "minilm.mlpackage")


@requires_macos
@pytest.mark.parametrize("units", ["CPUOnly", "ALL"])
@pytest.mark.parametrize("name", TINY_MODELS)
def test_prediction_on_macos(name, units):
    model, feeds = TINY_MODELS[name]()
    for _ in range(2):  # The second session loads the compiled model from the cache.
        assert_matches_reference(model, feeds(), Framework(), 1e-3, provider_options={"MLComputeUnits": units})


@requires_macos
@pytest.mark.parametrize("last", [0, 1])
def test_argmax_on_macos_breaks_ties_like_onnx(last):
    graph = GraphBuilder()
    indices = graph.ArgMax(graph.add_input("x", [64, 8]), axis=1, select_last_index=last)
    assert_matches_reference(
        graph.build_model(indices, graph.Cast(indices, to=6)), {"x": make_normal(64, 8).round()}, Framework()
    )
