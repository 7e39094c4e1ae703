"""Time eager operator calls against the equivalent NumPy functions.

python -m partita_tools.benchmarks.direct_calls [--json]
"""

from functools import partial
from typing import Annotated, Any

import numpy as np
import typer

import partita
from partita_tools.benchmarks.timing import measure_latency
from partita_tools.io.console import print_json, print_table

# Each operator's input shapes, and NumPy's function for it if there is one.
_CASES: dict[str, tuple[list[tuple[int, ...]], Any]] = {
    "Add": ([(16,), (16,)], np.add),
    "MatMul": ([(1024, 1024), (1024, 1024)], np.matmul),
    "Conv": ([(1, 64, 56, 56), (64, 64, 3, 3)], None),
}


def measure_operator(name: str, seconds: float) -> dict[str, Any]:
    shapes, numpy_function = _CASES[name]
    inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    operator = partita.create_op(name)
    result: dict[str, Any] = {"operator": name, "tier": None}
    functions = {"create_op": operator, "ops": getattr(partita.ops, name), "numpy": numpy_function}
    for api, function in functions.items():
        result[f"{api}_seconds"] = None
        if function:
            function(*inputs)  # The first call compiles.
            result[f"{api}_seconds"] = measure_latency(partial(function, *inputs), seconds)
    return result | {"tier": operator.placement(*inputs).tier}


def main(
    seconds: Annotated[float, typer.Option(min=0.001, help="Time for each measurement.")] = 0.3,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    results = [measure_operator(name, seconds) for name in _CASES]
    if as_json:
        print_json(results)
        return
    rows = (
        [f"{cell * 1e6:.2f}" if isinstance(cell, float) else cell for cell in result.values()] for result in results
    )
    print_table(["operator", "tier", "create_op µs", "ops µs", "NumPy µs"], rows)


if __name__ == "__main__":
    typer.run(main)
