"""Random valid graphs for testing a compiler, each with a series of feeds of different shapes.

The generator draws from either hypothesis, which can shrink a failure, or a seeded PRNG, for long runs.
"""

import random
from typing import NamedTuple

import onnx

from tests.support.nodes import Feeds
from tests.support.random_graphs.generator import FEED_COUNT, GraphGenerator, RandomSource
from tests.support.random_graphs.mutations import MUTATIONS, add_unary
from tests.support.random_graphs.patterns import PATTERNS

TOLERANCE = 1e-3  # Rounding errors add up along a chain.

_MAX_MUTATIONS = 9
_ATTEMPTS = 3


class RandomGraph(NamedTuple):
    model: onnx.ModelProto
    series: list[Feeds]


def generate_portable_graph(seed: int) -> RandomGraph:
    """Generate a graph for every provider: it has only common operators and finite results."""
    return generate_graph(random.Random(seed).randrange, is_portable=True)


def generate_graph(draw_integer: RandomSource, is_portable: bool = False) -> RandomGraph:
    generator = GraphGenerator(draw_integer, is_portable)
    # With few kinds of mutation in each graph, rare combinations occur far more often.
    mutations = [generator.draw_choice(MUTATIONS) for _ in range(generator.draw_choice((2, 3, 5, 10)))]
    pattern = generator.draw_choice(PATTERNS) if not is_portable and generator.draw_boolean(0.4) else None
    continue_probability = 0.6 if is_portable else 0.5  # Compiling takes most of a long run's time.
    for _ in range(_MAX_MUTATIONS):
        mutation = pattern if pattern and generator.draw_boolean(0.5) else generator.draw_choice(mutations)
        try_mutation = generator.try_mutation_twice if generator.draw_boolean(0.1) else generator.try_mutation
        if any(try_mutation(mutation) for _ in range(_ATTEMPTS)) and mutation is pattern:
            pattern = None
        if not pattern and len(generator.results) > 1 and not generator.draw_boolean(continue_probability):
            break
    if not generator.results:
        generator.try_mutation(add_unary)
    used = {name for node in generator.graph.nodes for name in node.input}
    outputs = [name for name in generator.results if name not in used or generator.draw_boolean(0.15)]
    generator.graph.inputs = [value for value in generator.graph.inputs if value.name in used]
    names = [value.name for value in generator.graph.inputs]
    series = [{name: generator.arrays[name][feed_index] for name in names} for feed_index in range(FEED_COUNT)]
    return RandomGraph(generator.graph.build_model(*outputs), series)
