"""Traversal and sweep of tree ensembles match the NumPy tier bit for bit."""

from collections import defaultdict

import numpy as np
import pytest
from onnx import numpy_helper

import partita
from partita_cpu.compiled_tier import CompiledTier
from partita_cpu.kernels.ml import tree_tables
from tests.support.cpu import aarch64
from tests.support.cpu.compiled import assert_matches_numpy, create_compiled_session
from tests.support.graphs import GraphBuilder

WIDTH = 3


def build_ensemble(sizes, values, targets=1, aggregate=1, modes=7, chain=False, between=None):
    """Build a TreeEnsemble with `sizes` branches per tree, whose thresholds are drawn from `values`."""
    rng, lists, roots = np.random.default_rng(len(sizes)), defaultdict(list), []
    leaf_count = 50  # Trees share them.
    for size in sizes:
        root = len(lists["nodes_truenodeids"])
        roots.append(root)
        open_links = []
        for branch in range(root, root + size):
            if open_links:
                side, parent = open_links.pop(-1 if chain else rng.integers(len(open_links)))
                lists[f"nodes_{side}nodeids"][parent] = branch
                lists[f"nodes_{side}leafs"][parent] = 0
            for side in rng.permutation(["true", "false"]):
                lists[f"nodes_{side}nodeids"].append(int(rng.integers(leaf_count)))
                lists[f"nodes_{side}leafs"].append(1)
                open_links.append((side, branch))
    count = sum(sizes)
    node_modes = rng.integers(modes, size=count).astype(np.uint8)
    sets = rng.choice(values[~np.isnan(values)], ((node_modes == 6).sum(), 4))
    sets[:, -1] = np.nan
    tensors = {
        "nodes_modes": node_modes,
        "nodes_splits": rng.choice(values, count),
        "leaf_weights": rng.standard_normal(leaf_count).astype(values.dtype),
    } | ({"membership_values": sets.ravel()} if sets.size else {})
    g = GraphBuilder()
    x = g.add_input("x", ["rows", "features"], values.dtype)
    scores = g.TreeEnsemble(
        between(g, x) if between else x,
        domain="ai.onnx.ml",
        tree_roots=roots,
        n_targets=targets,
        aggregate_function=aggregate,
        nodes_featureids=rng.integers(WIDTH, size=count).tolist(),
        nodes_missing_value_tracks_true=rng.integers(2, size=count).tolist(),
        leaf_targetids=rng.integers(targets, size=leaf_count).tolist(),
        **lists,
        **{name: numpy_helper.from_array(array) for name, array in tensors.items()},
    )
    model = g.build_model(scores)
    model.opset_import.add(domain="ai.onnx.ml", version=5)
    return model


def assert_scores_match(model, values, lanes, counts=(1, 9, 300, 701)):
    rng = np.random.default_rng(0)
    series = [{"x": rng.choice(values, (count, WIDTH))} for count in counts]
    assert_matches_numpy(model, series, lanes, threads=(1, 3), tolerance=0)


def get_edge_values(dtype=np.float32):
    return np.array([-np.inf, -1, -0.0, 0, 1, np.nextafter(dtype(1), 2), np.inf, np.nan], dtype)


@pytest.fixture(params=["walked", "swept"])
def method(request, monkeypatch):
    """Force the sweep for all but a few rows, or never use it."""
    monkeypatch.setattr(tree_tables, "_LEVEL_COST", 1e3 if request.param == "swept" else 1e-3)


@pytest.mark.parametrize(
    ("dtype", "targets", "aggregate"), [(np.float32, 1, 1), (np.float64, 3, 2), (np.float32, 4, 3)]
)
def test_every_mode_with_missing_values(dtype, targets, aggregate, method, lanes):
    assert_scores_match(
        build_ensemble([1, *range(3, 40)], get_edge_values(dtype), targets, aggregate),
        get_edge_values(dtype),
        lanes,
    )


@pytest.mark.parametrize("branches", [255, 256])
def test_more_than_255_thresholds(branches, method, lanes):
    values = np.append(np.arange(2000, dtype=np.float32), np.float32(np.nan))
    assert_scores_match(build_ensemble([branches] * 9, values, modes=4), values, lanes)


def test_degenerate_tree(method, lanes):
    assert_scores_match(build_ensemble([150, 1], get_edge_values(), chain=True), get_edge_values(), lanes)


def test_strided_rows(method):
    def reversed_features(g, x):
        return g.Slice(x, [-1], [-WIDTH - 1], [1], [-1])

    assert_scores_match(
        build_ensemble([20] * 3, get_edge_values(), between=reversed_features),
        get_edge_values(),
        lanes=0,
    )


@pytest.mark.parametrize(("targets", "length"), [(3, 3), (19, 19), (23, 18)])
def test_multi_target_leaves(targets, length, method, lanes):
    """Two stumps, whose leaves score the first or the last targets."""
    votes = [(t, n, k + (n - 1) * (targets - length)) for t in (0, 1) for n in (1, 2) for k in range(length)]
    trees, nodes, ids = zip(*votes, strict=True)
    g = GraphBuilder()
    scores = g.TreeEnsembleRegressor(
        g.add_input("x", ["rows", WIDTH]),
        domain="ai.onnx.ml",
        n_targets=targets,
        nodes_treeids=[0, 0, 0, 1, 1, 1],
        nodes_nodeids=[0, 1, 2] * 2,
        nodes_featureids=[0, 0, 0, 2, 0, 0],
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * 2,
        nodes_values=[0.0] * 6,
        nodes_truenodeids=[1, 0, 0] * 2,
        nodes_falsenodeids=[2, 0, 0] * 2,
        target_treeids=trees,
        target_nodeids=nodes,
        target_ids=ids,
        target_weights=g.rng.standard_normal(len(votes)).tolist(),
    )
    model = g.build_model(scores)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    assert_scores_match(model, get_edge_values(), lanes)


def test_too_few_features_raise():
    session = create_compiled_session(build_ensemble([30], get_edge_values()))
    session.run(None, {"x": np.zeros((2, WIDTH + 1), np.float32)})
    for width in (WIDTH - 1, 0):
        with pytest.raises(partita.NodeFailed, match="read 3 features"):
            session.run(None, {"x": np.zeros((2, width), np.float32)})


def test_cuda_falls_back_to_cpu():
    [record] = partita.plan_placement(build_ensemble([3], get_edge_values()), ["CUDAExecutionProvider"])
    assert record.provider == "CPUExecutionProvider"


def test_neon(monkeypatch, tmp_path):
    """Emulate if the tools are installed, and otherwise only compile."""
    build = CompiledTier.compile_program

    def cross_build(tier, program):
        code = aarch64.CrossCompiledProgram(program, tier.settings.threads, tmp_path)
        return build(tier, program) if aarch64.describe_missing_tools() else code

    monkeypatch.setattr(CompiledTier, "compile_program", cross_build)
    assert_scores_match(
        build_ensemble([20] * 5, get_edge_values(), targets=2),
        get_edge_values(),
        lanes=0,
        counts=[3, 300],
    )
