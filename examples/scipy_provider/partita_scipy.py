"""An execution provider that runs a few operators on SciPy's special functions."""

import importlib.util

import numpy as np

from partita.provider import OpSupport, Provider

# Each operator's function in scipy.special, and its first opset.
OPERATORS = {"Erf": ("erf", 9), "Sigmoid": ("expit", 6)}
DTYPES = ("float32", "float64")


class SciPyProvider(Provider):
    name = "SciPyExecutionProvider"
    rank = 50  # Lower than the CPU's 90, so it has higher priority.
    returns_fresh_outputs = True

    def absence(self):
        return None if importlib.util.find_spec("scipy") else "SciPy is missing; pip install scipy"

    def supported_ops(self):
        for op_type, (_, since) in OPERATORS.items():
            yield OpSupport("", op_type, (since, None), DTYPES)

    def refusal(self, node):
        if node.operator not in OPERATORS or node.opset < OPERATORS[node.operator][1]:
            return f"SciPy has no {node.operator} for opset {node.opset}"
        if str(node.inputs[0].dtype) not in DTYPES:
            return "it takes only float32 and float64"
        return None

    def compile(self, region):
        from scipy import special  # Imported lazily, because `refusal` must work without SciPy.

        steps = [
            (getattr(special, OPERATORS[node.operator][0]), node.inputs[0], node.outputs[0]) for node in region.nodes
        ]

        def run(inputs):
            arrays = dict(zip(region.inputs, inputs, strict=True))
            for function, operand, result in steps:
                arrays[result] = np.asarray(function(arrays.get(operand, operand.constant)))
            return [arrays[value] for value in region.outputs]

        return run
