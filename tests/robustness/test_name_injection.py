"""No name from a model appears in generated source or in a disk cache key."""

import builtins
from unittest import mock

import onnx
import pytest

from partita_cpu.codegen import jit
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.tiny_models import TINY_MODELS

MARKER = "injected"
PREFIX = f'{MARKER}"\n/../'


def prefix_names(model, feeds):
    model = onnx.compose.add_prefix(model, PREFIX)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param = PREFIX + dim.dim_param
    return model, {PREFIX + name: array for name, array in feeds.items()}


@pytest.mark.parametrize("name", TINY_MODELS)
def test_generated_source_contains_no_model_names(name):
    model, feeds = TINY_MODELS[name](layer_count=1)
    model, feeds = prefix_names(model, feeds())
    with (
        mock.patch.object(jit, "get_object_file", wraps=jit.get_object_file) as load,
        mock.patch.object(builtins, "eval", wraps=eval) as evaluate,
    ):
        (session := create_compiled_session(model)).run(None, feeds)
    assert_all_compiled(session)
    kernel_sources = [f"{key} {build_module()}" for (key, _, build_module), _ in load.call_args_list]
    python_sources = [source for (source, *_), _ in evaluate.call_args_list if isinstance(source, str)]
    assert kernel_sources and python_sources
    assert not any(MARKER in text for text in kernel_sources + python_sources)
