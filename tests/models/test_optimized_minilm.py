"""MiniLM after onnxruntime's transformer optimiser and each of its quantisers."""

import copy
from functools import partial

import numpy as np
import onnx
import pytest

import partita
from tests.support.cpu.compiled import assert_all_compiled, create_compiled_session
from tests.support.nodes import NUMPY_TIER, assert_outputs_match, create_onnxruntime_session

pytestmark = pytest.mark.full


def make_feeds(seed, batch=2, tokens=24):
    ids = np.random.default_rng(seed).integers(1000, 20000, (batch, tokens))
    ids[:, 0], ids[:, -1] = 101, 102
    mask = np.ones_like(ids)
    mask[1:, tokens // 2 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.fixture(scope="module")
def original_model_path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def optimize_model(source, target, **settings):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options = FusionOptions("bert")
    vars(options).update(settings)
    model = optimize_by_fusion(onnx.load(source), "bert", 12, 384, options)
    model.save_model_to_file(str(target))


def quantize_dynamic(source, target):
    from onnxruntime import quantization

    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(onnx.load(source), target, reduce_range=True, extra_options=types)


def quantize_static(source, target, form):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        remaining = map(make_feeds, range(10, 14))

        def get_next(self):
            return next(self.remaining, None)

    quantization.quantize_static(
        onnx.load(source),
        target,
        Samples(),
        quantization.QuantFormat[form],
        op_types_to_quantize=["MatMul", "Mul"],
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )


def quantize_to_4_bits(source, target):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # For its 4-bit tables the quantiser declares opset 21, but leaves the other nodes as they are.
    model = onnx.version_converter.convert_version(onnx.load(source), 21)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def optimize_and_quantize(source, target):
    optimize_model(source, target)
    quantize_dynamic(str(target), target)


# Each conversion function, and operators that its result must contain.
FLOAT_CONVERSIONS = {
    "optimised": (
        optimize_model,
        "Attention BiasGelu EmbedLayerNormalization SkipLayerNormalization",
    ),
    "optimised, separate projections": (
        partial(optimize_model, use_multi_head_attention=True, enable_gelu_approximation=True),
        "MultiHeadAttention FastGelu",
    ),
    "4-bit": (quantize_to_4_bits, "MatMulNBits GatherBlockQuantized"),
}
QUANTIZED_CONVERSIONS = {
    "dynamic": (quantize_dynamic, "DynamicQuantizeLinear MatMulInteger"),
    "optimised, dynamic": (optimize_and_quantize, "QAttention QEmbedLayerNormalization"),
    "QDQ": (partial(quantize_static, form="QDQ"), "QuantizeLinear DequantizeLinear"),
    "QOperator": (partial(quantize_static, form="QOperator"), "QLinearMatMul QLinearMul"),
}


def convert_model(conversion, original, directory):
    convert, operators = conversion
    convert(original, directory / "model.onnx")
    model = onnx.load(directory / "model.onnx")
    assert set(operators.split()) <= {node.op_type for node in model.graph.node}
    return model


@pytest.fixture(scope="module", params=QUANTIZED_CONVERSIONS)
def quantized_model(request, original_model_path, tmp_path_factory):
    return convert_model(QUANTIZED_CONVERSIONS[request.param], original_model_path, tmp_path_factory.mktemp("minilm"))


def create_tier_sessions(model):
    data = model.SerializeToString()
    return create_compiled_session(data), partita.InferenceSession(data, providers=NUMPY_TIER)


@pytest.mark.parametrize("conversion_name", FLOAT_CONVERSIONS)
def test_float_activations_match_onnxruntime(conversion_name, original_model_path, tmp_path):
    """onnxruntime differs from itself by up to 3e-6 on these, with its optimiser on and off."""
    model = convert_model(FLOAT_CONVERSIONS[conversion_name], original_model_path, tmp_path)
    reference_session, sessions = (
        create_onnxruntime_session(model.SerializeToString()),
        create_tier_sessions(model),
    )
    for feeds in (make_feeds(0), make_feeds(1, batch=1, tokens=7)):
        for session in sessions:
            assert_outputs_match(session.run(None, feeds), reference_session.run(None, feeds), 2e-5)
    assert_all_compiled(sessions[0])


def perturb_weights(model):
    """Return a copy whose float weights are perturbed by about the error of float32 arithmetic."""
    model, generator = copy.deepcopy(model), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.dims:
            values = onnx.numpy_helper.to_array(tensor)
            values = values * (1 + 3e-6 * generator.standard_normal(values.shape, np.float32))
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model


def test_quantized_activations_within_onnxruntime_variation(quantized_model):
    """One activation that rounds differently changes the whole output by 1 to 30 percent.

    The tolerance is onnxruntime's own variation. Its optimizer leaves some of these models unchanged, so the effect of
    perturbing the weights is measured too.
    """
    import onnxruntime

    data, all_feeds = quantized_model.SerializeToString(), [make_feeds(seed) for seed in range(6)]
    reference_session = create_onnxruntime_session(data)
    expected = [reference_session.run(None, feeds)[0] for feeds in all_feeds]

    def measure_error(session):
        differences = (
            session.run(None, feeds)[0] - reference for feeds, reference in zip(all_feeds, expected, strict=True)
        )
        return max(map(np.linalg.norm, differences)) / np.linalg.norm(expected[0])

    optimised = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    baselines = (
        optimised,
        create_onnxruntime_session(perturb_weights(quantized_model).SerializeToString()),
    )
    tolerance, sessions = max(map(measure_error, baselines)), create_tier_sessions(quantized_model)
    for session in sessions:
        assert measure_error(session) <= 2 * tolerance + 1e-5
    assert_all_compiled(sessions[0])


def add_outputs(model, names):
    model = copy.deepcopy(model)
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in declared)
    return model


def test_nodes_match_with_onnxruntime_activations(quantized_model):
    """Every node reads onnxruntime's 8-bit activations, so no rounding is amplified."""
    feeds = make_feeds(0)
    names = [name for node in quantized_model.graph.node for name in node.output if name]
    values = create_onnxruntime_session(add_outputs(quantized_model, names).SerializeToString()).run(names, feeds)
    expected = dict(zip(names, values, strict=True))
    rounded = [name for name in names if expected[name].dtype in (np.uint8, np.int8)]
    assert len(rounded) > 40

    model = add_outputs(quantized_model, rounded)
    for node in model.graph.node:
        node.input[:] = [f"input {name}" if name in rounded else name for name in node.input]
    for name in rounded:
        activation = feeds[f"input {name}"] = expected[name]
        element_type = onnx.helper.np_dtype_to_tensor_dtype(activation.dtype)
        declared = onnx.helper.make_tensor_value_info(f"input {name}", element_type, activation.shape)
        model.graph.input.append(declared)

    for session in create_tier_sessions(model):
        result, *activations = session.run(None, feeds)
        assert_outputs_match([result], [expected[model.graph.output[0].name]], 2e-5)
        for name, actual in zip(rounded, activations, strict=True):
            differences = abs(actual.astype(int) - expected[name])
            assert differences.max() <= 1, name
            assert differences.mean() < 0.002, name
