"""Run a model over a Ray data set: `dataset.map_batches(Predictor, ...)`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from partita.errors import InvalidArgument
from partita.loading.files import ModelSource
from partita.options import SessionOptions
from partita.provider_registry import ProviderSpec
from partita.session import InferenceSession
from partita.utils.locks import defer_fork
from partita.utils.masked_arrays import to_unmasked_array
from partita.utils.signals import reraise_signal_exception


class Predictor:
    """A callable for `map_batches`. Ray creates one instance, and so one session, per actor.

    `inputs` maps a model input to its column, where their names differ. The result has the columns in `keep` (default:
    all), and one for each name in `outputs` (default: the model's outputs).
    """

    def __init__(
        self,
        model: ModelSource,
        options: SessionOptions | None = None,
        providers: Sequence[ProviderSpec] | None = None,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
    ) -> None:
        options = options or SessionOptions()
        thread_count = options.intra_op_num_threads or _count_assigned_cpus()
        self.session = InferenceSession(model, replace(options, intra_op_num_threads=thread_count), providers)
        names = [arg.name for arg in self.session.get_inputs()]
        if unknown_names := (inputs or {}).keys() - names:
            raise InvalidArgument(f"the model has no input {min(unknown_names)!r}; inputs: {names}")
        self._columns = {name: (inputs or {}).get(name, name) for name in names}
        self._outputs = outputs or [arg.name for arg in self.session.get_outputs()]
        self._keep = keep

    def __call__(self, batch: Mapping[str, np.ndarray]) -> dict[str, Any]:
        passthrough_columns = list(batch) if self._keep is None else self._keep
        if missing := [name for name in (*self._columns.values(), *passthrough_columns) if name not in batch]:
            raise InvalidArgument(f"the batch has no column {missing[0]!r}; it has {list(batch)}")
        feeds = {name: _stack_rows(column, batch[column]) for name, column in self._columns.items()}
        results = dict(zip(self._outputs, self.session.run(self._outputs, feeds), strict=True))
        row_count = len(next(iter(batch.values())))
        for name, result in results.items():
            shape = result.shape if isinstance(result, np.ndarray) else (len(result),)
            if shape[:1] != (row_count,):
                raise InvalidArgument(
                    f"output '{name}' has shape {list(shape)}, but the batch has {row_count} rows;"
                    " omit it from outputs="
                )
        return {name: batch[name] for name in passthrough_columns} | results


def _stack_rows(name: str, column: np.ndarray) -> np.ndarray:
    """Stack an object array of arrays, which is how Ray represents a Parquet list column."""
    if column.dtype != object or not len(column) or not isinstance(column[0], np.ndarray):
        return column
    rows = [_stack_rows(name, to_unmasked_array(row, f"column {name!r}")) for row in column]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise InvalidArgument(f"column {name!r} has rows of shapes {sorted(shapes)[:2]}; expected one shape")
    return np.stack(rows)


def _count_assigned_cpus() -> int:
    """Return the CPUs assigned to this Ray worker, which Ray does not enforce. Outside a worker return 0, for all."""
    try:
        with defer_fork():
            import ray
    except ImportError as error:
        reraise_signal_exception(error)
        return 0
    if not ray.is_initialized() or (context := ray.get_runtime_context()).get_task_id() is None:
        return 0
    return max(1, int(context.get_assigned_resources().get("CPU", 0)))
