"""Time the multiplication of a large sparse matrix by a few dense columns, on Partita, onnxruntime and SciPy.

    python -m partita_tools.benchmarks.sparse [--threads N] [--json]

Each runs in its own process, so that its peak memory, which includes the operands, is measured separately.
The exit status is 1 if the results differ.
"""

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Any

import numpy as np
import onnx
import typer

import partita
from partita_tools.benchmarks.timing import measure_latency
from partita_tools.io.console import print_json, print_table
from partita_tools.io.onnxruntime_session import create_onnxruntime_session

_PROVIDERS = ["CPUExecutionProvider"]
_MODEL = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    product (sparse_tensor(float[m, k]) a, float[k, n] b) => (float[m, n] y) {
        y = com.microsoft.SparseToDenseMatMul(a, b)
    }"""

MatmulCall = Callable[[], np.ndarray]


def _prepare_partita(a: Any, b: np.ndarray, threads: int) -> MatmulCall:
    options = partita.SessionOptions(_PROVIDERS, intra_op_num_threads=threads)
    session = partita.InferenceSession(onnx.parser.parse_model(_MODEL), options)
    feeds = {"a": partita.SparseTensor.from_scipy(a), "b": b}
    return lambda: session.run(None, feeds)[0]


def _prepare_onnxruntime(a: Any, b: np.ndarray, threads: int) -> MatmulCall:
    session = create_onnxruntime_session(onnx.parser.parse_model(_MODEL).SerializeToString(), threads)
    import onnxruntime as ort  # Only now that telemetry is off.

    shape, device = np.array(a.shape, np.int64), ort.OrtDevice.make("cpu", 0)
    if a.format == "csr":
        indices = [a.indices.astype(np.int64), a.indptr.astype(np.int64)]
        tensor = ort.SparseTensor.sparse_csr_from_numpy(shape, a.data, *indices, device)
    else:
        coordinates = np.stack(a.coords, 1).astype(np.int64)
        tensor = ort.SparseTensor.sparse_coo_from_numpy(shape, a.data, coordinates, device)
    feeds = {"a": ort.OrtValue.ort_value_from_sparse_tensor(tensor), "b": b}
    # The value does not keep its tensor alive.
    return lambda: (tensor, session.run(None, feeds)[0])[1]


def _prepare_scipy(a: Any, b: np.ndarray, threads: int) -> MatmulCall:
    return lambda: a @ b


_RUNTIMES = {"partita": _prepare_partita, "onnxruntime": _prepare_onnxruntime, "scipy": _prepare_scipy}


def measure_runtime(
    runtime: str, layout: str, size: int, per_row: int, columns: int, threads: int, seconds: float
) -> dict[str, Any]:
    """Time one runtime. The entries are in random columns, which is the worst case for the caches."""
    import resource

    from scipy import sparse

    rng, count = np.random.default_rng(0), size * per_row
    column_indices = np.sort(rng.integers(0, size, (size, per_row), np.int32)).ravel()
    row_offsets = np.arange(0, count + 1, per_row, dtype=np.int32)
    a = sparse.csr_array((rng.random(count, np.float32), column_indices, row_offsets), (size, size))
    b = rng.random((size, columns), np.float32)
    run_matmul = _RUNTIMES[runtime](a.asformat(layout), b, threads)
    sample = run_matmul()[:: max(size // 1000, 1)].copy()
    elapsed = measure_latency(run_matmul, seconds)
    max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = max_rss if sys.platform == "darwin" else max_rss * 1024
    return {"seconds": elapsed, "peak_bytes": peak_bytes, "sample": sample}


def main(
    size: Annotated[int, typer.Option(min=1, help="The matrix's rows and columns.")] = 1_000_000,
    per_row: Annotated[int, typer.Option(min=1, help="Entries in each row.")] = 10,
    columns: Annotated[int, typer.Option(min=1, help="Columns of the dense operand.")] = 16,
    layout: Annotated[str, typer.Option("--format", help="csr or coo.")] = "csr",
    threads: Annotated[int, typer.Option(min=0, help="0: all that the process may use.")] = 0,
    seconds: Annotated[float, typer.Option(min=0.001, help="Time for each runtime.")] = 1.0,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    if layout not in ("csr", "coo"):
        raise typer.BadParameter(f"got {layout!r}; expected csr or coo", param_hint="--format")
    job, results = (layout, size, per_row, columns, threads, seconds), {}
    for runtime in _RUNTIMES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[runtime] = pool.submit(measure_runtime, runtime, *job).result()
    expected = results["scipy"]["sample"]
    for result in results.values():
        result["agrees"] = bool(np.allclose(result.pop("sample"), expected, rtol=1e-4))
    if as_json:
        print_json(results)
    else:
        rows = (
            [name, f"{r['seconds'] * 1e3:.1f}", r["peak_bytes"] // 10**6, r["agrees"]] for name, r in results.items()
        )
        print_table(["runtime", "ms", "peak MB", "agrees"], rows)
    raise typer.Exit(not all(result["agrees"] for result in results.values()))


if __name__ == "__main__":
    typer.run(main)
