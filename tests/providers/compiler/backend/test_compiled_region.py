"""New sizes reuse compiled code, and sizes that break an assumption get code of their own."""

import itertools

import numpy as np
import pytest

import partita
from tests.support import tiny_models
from tests.support.cpu.compiled import assert_all_compiled, assert_matches_numpy, create_compiled_session
from tests.support.models import parse_model
from tests.support.nodes import NUMPY_TIER, assert_outputs_match, make_ints, make_normal

BATCHES_AND_LENGTHS = list(itertools.product((1, 2, 3, 5, 8), range(1, 121, 3)))


def run_all_sizes(model, make_feeds, sizes, compare_every):
    session = create_compiled_session(model, threads=2)
    reference = partita.InferenceSession(model, providers=NUMPY_TIER)
    for index, (batch, length) in enumerate(sizes):
        feeds = make_feeds(batch=batch, length=length)
        actual = session.run(None, feeds)
        assert actual[0].shape[:2] == (batch, length)
        if index % compare_every == 0:
            assert_outputs_match(actual, reference.run(None, feeds), 1e-4)
    assert_all_compiled(session)


@pytest.mark.parametrize("order", [1, -1], ids=["growing", "shrinking"])
def test_200_shapes_need_at_most_3_specializations(programs, order):
    assert len(set(BATCHES_AND_LENGTHS)) == 200
    run_all_sizes(*tiny_models.build_bert(), BATCHES_AND_LENGTHS[::order], compare_every=7)
    assert 1 <= len(programs) <= 3


@pytest.mark.full
def test_200_minilm_shapes_need_at_most_3_specializations(programs):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    run_all_sizes(path, tiny_models.build_bert().make_feeds, BATCHES_AND_LENGTHS, compare_every=33)
    assert 1 <= len(programs) <= 3


def test_decoder_compiles_once_for_prefill_and_once_for_decoding(programs):
    model, feeds = tiny_models.build_llama_step()
    steps = [feeds(batch=1, length=1, past=past) for past in range(6, 110)]
    assert_matches_numpy(model, [feeds(batch=1, length=6, past=0), *steps], threads=[2])
    assert len(programs) == 2


def test_image_sizes_share_a_specialization(programs):
    model, feeds = tiny_models.build_resnet()
    sizes = [(1, 32, 32), (3, 33, 47), (2, 64, 19), (1, 21, 90)]
    assert_matches_numpy(model, [feeds(*size) for size in sizes], threads=[2])
    assert len(programs) == 1


def test_each_broadcast_direction_gets_a_specialization(programs):
    model = parse_model("(float[a] x, float[b] y) => (float[c] z) { z = Sub(x, y) }")
    sizes = [(4, 4), (1, 5), (5, 1), (9, 9), (1, 70), (70, 1), (1, 1)]
    series = [{"x": make_normal(a), "y": make_normal(b, seed=1)} for a, b in sizes]
    assert_matches_numpy(model, series, threads=[1])
    assert len(programs) == 3


def test_integer_shape_inputs_are_symbolic(programs):
    model = parse_model("(float[n] x, int64[1] start, int64[1] end) => (float[m] y) { y = Slice(x, start, end) }")

    def make_series(bounds):
        return [{"x": make_normal(40), "start": make_ints(a), "end": make_ints(b)} for a, b in bounds]

    assert_matches_numpy(model, make_series((a, a + 9) for a in range(1, 30)), threads=[1])
    assert len(programs) == 1
    assert_matches_numpy(model, make_series(itertools.product((3, -3, 50, -50), repeat=2)), threads=[1])


def test_shape_input_may_be_int64_max_and_be_read_as_data():
    model = parse_model("""(float[n] x, int64[1] start, int64[1] end) => (float[m] y, int64[1] z) {
        y = Slice(x, start, end)
        z = Sub(end, start)
    }""")
    assert_matches_numpy(model, [{"x": make_normal(9), "start": make_ints(2), "end": make_ints(2**63 - 1)}])


def test_shape_mismatch_names_the_node_and_keeps_the_region_compiled():
    session = create_compiled_session(parse_model("(float[a] x, float[b] y) => (float[c] z) { [both] z = Add(x, y) }"))
    with pytest.raises(partita.NodeFailed, match="both"):
        session.run(None, {"x": make_normal(3), "y": make_normal(4)})
    [result] = session.run(None, {"x": make_normal(3), "y": make_normal(3)})
    np.testing.assert_array_equal(result, 2 * make_normal(3))
    assert_all_compiled(session)


def test_loop_is_split_by_a_size_from_a_shape_input():
    model = parse_model(
        """(float[n, 4] x, int64[1] start) => (float[m, 4] y) {
            part = Slice(x, start, end)
            y = Tile(part, repeats)
        }""",
        end=make_ints(2**63 - 1),
        repeats=make_ints(3, 1),
    )
    assert_matches_numpy(model, [{"x": make_normal(9, 4), "start": make_ints(n)} for n in (2, 5, -3)])


def test_inference_cache_distinguishes_similar_nodes():
    model = parse_model("""(float[a, b] x, float[a, b] y) => (float p, float q, float r, float s) {
        rows = Shape<end = 1>(x)
        columns = Shape<start = 1>(y)
        p = ConstantOfShape(rows)
        q = ConstantOfShape(columns)
        r = ArgMax<axis = 0>(x)
        s = ArgMax<axis = 1>(x)
    }""")
    for output in model.graph.output:
        output.ClearField("type")
    shapes = [(3, 3), (2, 5)]
    assert_matches_numpy(model, [{"x": make_normal(*s), "y": make_normal(*s)} for s in shapes], threads=[1])
