"""ONNX's node cases: each one that the provider supports is saved, reloaded and evaluated."""

import gc
import random
import warnings
from dataclasses import replace

import onnx
import pytest

import partita
from partita.testing.node_cases import check_case, get_known_failure, load_cases, to_python
from partita_coreml.provider import CoreMLProvider
from tests.support.coreml.sessions import COREML, create_coreml_session

_SHARD_COUNT = 8


def is_claimed(case):
    records = partita.plan_placement(case.model, [CoreMLProvider])
    return any(record.provider == COREML for record in records)


def convert_inputs_to_initializers(case):
    """Convert all inputs except the first to initializers, as in a real model."""
    inputs, outputs = case.data_sets[0]
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info, value in zip(model.graph.input[1:], to_python(inputs[1:]), strict=False):
        if not hasattr(value, "dtype"):
            return case
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, info.name))
    del model.graph.input[1:]
    return replace(case, model=model, data_sets=[(inputs[:1], outputs)])


def run_cases(names, framework):
    """Run the supported cases, and return the number that made a prediction."""
    failures, claimed, predicted = {}, 0, 0
    for name in names:
        case = load_cases()[name]
        if not is_claimed(case) and not is_claimed(case := convert_inputs_to_initializers(case)):
            continue
        gc.freeze()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", partita.FallbackWarning)
                check_case(case, lambda model: create_coreml_session(model, framework))
        except Exception as error:
            failures[name] = " ".join(str(error).split())[:400]
        claimed, predicted = claimed + 1, predicted + bool(framework.feeds)
        framework.feeds.clear()
        framework.packages.clear()
    print(f"{claimed} of {len(names)} cases claimed; {predicted} predicted")
    assert not failures, "\n".join(f"{name}: {reason}" for name, reason in failures.items())
    return predicted


def list_case_names():
    return [name for name in sorted(load_cases()) if not get_known_failure(name)]


def test_sampled_node_cases(framework):
    assert run_cases(random.Random(0).sample(list_case_names(), 60), framework) > 20


@pytest.mark.full
@pytest.mark.parametrize("part", range(_SHARD_COUNT))
def test_all_node_cases(framework, part):
    assert run_cases(list_case_names()[part::_SHARD_COUNT], framework) > 80
