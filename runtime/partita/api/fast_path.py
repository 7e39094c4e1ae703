"""The fast path of `InferenceSession.run`, for a model that is a single region."""

import operator
from collections.abc import Sequence
from typing import Any

from partita.ir.graph import Graph
from partita.provider import Region


class FastPath:
    """Maps the model's inputs and outputs to those of `Region.fast_call`."""

    def __init__(self, region: Region, graph: Graph, input_names: Sequence[str], output_names: list[str]) -> None:
        """Create the mapping. `input_names` and `output_names` are in the order of the graph's inputs and outputs."""
        input_name_by_value = dict(zip(graph.inputs, input_names, strict=True))
        output_name_by_value = dict(zip(graph.outputs, output_names, strict=True))
        inputs = [input_name_by_value[value] for value in region.inputs]
        outputs = [output_name_by_value[value] for value in region.outputs]
        self.region, self.input_count, self.output_names = region, len(inputs), output_names
        self.is_single_call = not region.separate_bodies
        self.gather_inputs = operator.itemgetter(*inputs, inputs[0])  # Returns a tuple even for one input.
        self.is_ordered = outputs == output_names
        self._output_indices = {name: index for index, name in enumerate(outputs)}

    def select_outputs(self, results: list[Any], output_names: Sequence[str] | None) -> list[Any]:
        """Return the results for `output_names`. Raise KeyError unless they name distinct outputs."""
        indices = [self._output_indices[name] for name in output_names or self.output_names]
        if len(set(indices)) < len(indices):
            raise KeyError
        return [results[index] for index in indices]
