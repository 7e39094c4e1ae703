import numpy as np
import onnx
import pytest

import partita
from partita_compiler.passes import contractions
from tests.support.decompositions import build_contrib_model, check_node, make_int32s, run_node
from tests.support.nodes import assert_outputs_match, create_onnxruntime_session, make_normal

HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 32

# Tokens, the past's capacity, and each batch entry's length afterwards.
PHASES = {
    "prompt": (5, None, [5, 5]),
    "prompt with an empty past": (5, 0, [5, 5]),
    "prompt into a buffer": (5, 9, [5, 5]),
    "step": (1, 6, [7, 7]),
    "ragged step": (1, 6, [7, 4]),
    "step in a buffer": (1, 12, [4, 7]),
    "second prompt": (3, 4, [7]),
}


def make_arguments(phase, packed=False, pairs=0, dtype=np.float32, extra=(), **attributes):
    tokens, capacity, lengths = phase
    batch = len(lengths)
    qkv = [
        make_normal(batch, tokens, heads * HEAD_SIZE, dtype=dtype, seed=seed)
        for seed, heads in enumerate((HEADS, KV_HEADS, KV_HEADS))
    ]
    past = caches = [None, None]
    if capacity is not None:
        past = [make_normal(batch, KV_HEADS, capacity, HEAD_SIZE, dtype=dtype, seed=s) for s in (3, 4)]
    if pairs:
        caches = [function(make_normal(16, pairs)).astype(dtype) for function in (np.cos, np.sin)]
        attributes["do_rotary"] = 1
    if packed:
        qkv = [np.concatenate(qkv, -1), None, None]
    inputs = [*qkv, *past, make_int32s(*lengths) - 1, np.int32(max(lengths)), *caches, *extra]
    node = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "outputs": 3, **attributes}
    return ["GroupQueryAttention", *inputs], node


def check_phase(phase, **options):
    inputs, node = make_arguments(PHASES[phase], **options)
    check_node(*inputs, **node)


@pytest.mark.parametrize("phase", PHASES)
def test_caches_and_positions(phase):
    check_phase(phase, pairs=16)


@pytest.mark.parametrize("phase", ["prompt", "ragged step"])
@pytest.mark.parametrize(
    "options",
    [
        {"packed": True, "pairs": 8, "rotary_interleaved": 1},
        {"local_window_size": 3, "softcap": 1.5, "scale": 0.3},
        {"smooth_softmax": 1, "unranked": True},
        {"causal": 0},
        {"dtype": np.float16, "pairs": 16, "tolerance": 5e-3},
    ],
    ids=lambda options: "+".join(options),
)
def test_options(phase, options):
    check_phase(phase, **options)


@pytest.mark.parametrize("phase", ["prompt", "step in a buffer"])
def test_position_ids_bias_and_sinks(phase):
    tokens, _, lengths = PHASES[phase]
    positions = np.arange(tokens) + np.array([[2], [6]])
    bias = make_normal(2, 1, tokens, max(lengths))
    check_phase(phase, pairs=16, softcap=2.0, extra=[positions, bias, make_normal(HEADS)])


def test_right_padded_prompt():
    inputs, node = make_arguments((5, None, [5, 3]), pairs=16)
    check_node(*inputs, **node)


def test_decoding_fuses_attention_and_compiles_once(monkeypatch):
    def build_step(past):
        inputs, node = make_arguments((1, past, [past + 1, past]), pairs=16, local_window_size=5)
        return build_contrib_model(*inputs, **node)

    model = onnx.load_from_string(build_step(3)[0])
    queries, keys, values, past_keys, past_values = model.graph.input[:5]
    for declared in (queries, keys, values):
        declared.type.tensor_type.shape.dim[1].dim_param = "tokens"
    for declared in (past_keys, past_values):
        declared.type.tensor_type.shape.dim[2].dim_param = "past"
    data = model.SerializeToString()
    session = partita.InferenceSession(data, providers=["CPUExecutionProvider"])
    fused, match_attention = [], contractions.match_attention

    def record_match(*operands):
        fused.append(match_attention(*operands))
        return fused[-1]

    monkeypatch.setattr(contractions, "match_attention", record_match)
    for past in range(3, 12):
        feeds = build_step(past)[1]
        assert_outputs_match(session.run(None, feeds), create_onnxruntime_session(data).run(None, feeds))
    assert sum(map(bool, fused)) == 1


@pytest.mark.parametrize("lengths", [[7, 0], [9, 7]])
def test_out_of_range_lengths_are_rejected(lengths):
    inputs, node = make_arguments((1, 6, lengths))
    with pytest.raises(partita.PartitaError, match="GroupQueryAttention"):
        run_node(*inputs, **node)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_num_heads": 3}, "not a multiple"),
        ({"do_rotary": 1}, "needs cos_cache"),
        ({"local_window_size": 0}, "local_window_size"),
        ({"k_quant_type": "PER_TENSOR"}, "k_quant_type is not supported"),
        ({"sliding_window_cache": 1}, "sliding_window_cache is not supported"),
        ({"colour": 1}, "unknown attribute 'colour'"),
    ],
)
def test_invalid_or_unsupported(options, cause):
    inputs, node = make_arguments(PHASES["step"], **options)
    with pytest.raises(partita.PartitaError, match=cause):
        run_node(*inputs, **node)
