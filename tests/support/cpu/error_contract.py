"""Random float32 MatMul and Conv graphs, checked element by element against float64."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnx
import pytest

import partita
from partita_cpu.codegen.target import Target, get_host_target
from partita_cpu.kernels.convolution import winograd_planning
from tests.support.graphs import GraphBuilder
from tests.support.nodes import NUMPY_TIER


@contextlib.contextmanager
def force_winograd(plan_index=0):
    """Select a Winograd plan whatever its cost. The run-time check still applies."""
    list_choices = winograd_planning._list_transforms

    def select_choice(windows):
        choices = list(list_choices(windows))
        return [choices[plan_index % len(choices)]] if choices else []

    with (
        mock.patch.object(winograd_planning, "_MAX_COST_RATIO", math.inf),
        mock.patch.object(winograd_planning, "_list_transforms", select_choice),
        mock.patch.object(winograd_planning, "is_usually_accepted", lambda *_: True),
    ):
        yield


@contextlib.contextmanager
def force_paired_gemm():
    if not get_host_target().has_feature("fma"):
        pytest.skip("the paired microkernel needs x86 FMA")
    with mock.patch.object(Target, "has_spare_adders", True):
        yield


def _draw_mask(rng, shape):
    """Return a mask with a random interval along each of some axes."""
    mask = np.ones(shape, bool)
    for axis in rng.choice(len(shape), rng.integers(1, 3), replace=False):
        start, stop = sorted(rng.integers(0, shape[axis] + 1, 2))
        indices = np.indices(shape, sparse=True)[axis]
        mask &= (indices >= start) & (indices <= stop)
    return mask


def _draw_axis_scales(rng, shape):
    axis, decades = rng.integers(len(shape)), rng.choice([0.5, 2, 6])
    scale_shape = [size if index == axis else 1 for index, size in enumerate(shape)]
    return 10 ** rng.uniform(-decades, decades, scale_shape)


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: rng.random(shape),
    "offset": lambda rng, shape: rng.normal(5, 1, shape),
    "rectified": lambda rng, shape: np.maximum(rng.normal(-rng.random(), 1, shape), 0),
    "heavy tails": lambda rng, shape: rng.normal(size=shape) ** 3,
    "log-uniform": lambda rng, shape: 10 ** rng.uniform(-8, 2, shape),
    "constant": lambda rng, shape: np.full(shape, rng.random()),
    "binary": lambda rng, shape: rng.choice([-1, 1], shape) * rng.random(),
    "integer": lambda rng, shape: rng.integers(-40, 41, shape).astype(float),
}
MODIFIERS = {
    "none": lambda rng, x: x,
    "zero region": lambda rng, x: x * ~_draw_mask(rng, x.shape),
    "no-data region": lambda rng, x: np.where(_draw_mask(rng, x.shape), rng.choice([-9999, 1e20]), x),
    # Moderate steps put tiles on both sides of the check's threshold.
    "step": lambda rng, x: np.where(_draw_mask(rng, x.shape), x * 10 ** rng.uniform(0, 3), x),
    "scaled axis": lambda rng, x: x * _draw_axis_scales(rng, x.shape),
    "random mask": lambda rng, x: x * (rng.random(x.shape) < rng.random()),
    "outliers": lambda rng, x: np.where(rng.random(x.shape) < 1e-3, x * 1e3, x),
}


@dataclass(frozen=True)
class ErrorContractCase:
    op_type: str
    weight: np.ndarray
    attributes: dict
    inputs: list[np.ndarray]

    def build_model(self, weight=None) -> onnx.ModelProto:
        graph, weight = GraphBuilder(), self.weight if weight is None else weight
        shape = [None] * self.inputs[0].ndim
        shape[1] = self.inputs[0].shape[1]
        x = graph.add_input("x", shape, weight.dtype)
        return graph.build_model(graph.add_node(self.op_type, x, weight, **self.attributes))

    def compute_error_ratio(self, session) -> float:
        """Return the largest error as a fraction of the contract's bound, over all inputs."""
        weight = self.weight.astype(np.float64)
        exact, magnitude = (
            partita.InferenceSession(self.build_model(w), providers=NUMPY_TIER) for w in (weight, abs(weight))
        )
        term_count = len(weight) if self.op_type == "MatMul" else weight[0].size
        ratios = []
        for x in self.inputs:
            [actual] = session.run(None, {"x": x})
            [expected] = exact.run(None, {"x": x.astype(np.float64)})
            [magnitude_sum] = magnitude.run(None, {"x": abs(x.astype(np.float64))})
            bound = max(term_count, 64) * 2.0**-24 * magnitude_sum
            if (x == np.rint(x)).all() and (weight == np.rint(weight)).all():
                bound[magnitude_sum < 2**24] = 0
            ratios.append(np.max(abs(actual - expected) / (bound + 1e-300)))
        return float(np.max(ratios))


def _draw_operand(rng, shape, distribution=None, modifier=None):
    distribution = distribution or rng.choice(list(DISTRIBUTIONS))
    modifier = modifier or rng.choice(list(MODIFIERS))
    return MODIFIERS[modifier](rng, DISTRIBUTIONS[distribution](rng, shape)).astype(np.float32)


def draw_case(op_type, seed) -> ErrorContractCase:
    """Most weights are dense, so that the fast algorithms accept them and check the inputs."""
    rng, attributes = np.random.default_rng(seed), {}
    if op_type == "MatMul":
        k_size = int(rng.choice([128, 131, 384, 1030]))
        weight_shape, input_shape = (k_size, int(rng.choice([128, 150]))), (64, k_size)
    else:
        channel_count = int(rng.choice([16, 35, 64, 256]))
        taps = [[3, 3], [3, 3], [5, 5], [2, 3], [3], [5], [7]][rng.integers(7)]
        weight_shape = (int(rng.choice([16, 40])), channel_count, *taps)
        input_shape = (1, channel_count, *([13, 18] if len(taps) == 2 else [150]))
        attributes = {
            "pads": rng.integers(0, 3, 2 * len(taps)).tolist(),
            "dilations": rng.choice([1, 1, 2], len(taps)).tolist(),
        }
    if seed % 3:
        distribution = rng.choice(["normal", "positive", "offset"])
        weight = _draw_operand(rng, weight_shape, distribution, rng.choice(["none", "scaled axis"]))
    else:
        weight = _draw_operand(rng, weight_shape, modifier=rng.choice(["none", "zero region"]))
    inputs = [_draw_operand(rng, input_shape, modifier=modifier) for modifier in MODIFIERS]
    inputs += [_draw_operand(rng, input_shape, name, "none") for name in ("normal", "integer")]
    return ErrorContractCase(op_type, weight, attributes, inputs)
