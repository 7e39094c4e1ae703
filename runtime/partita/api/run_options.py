"""Options of one run."""

from collections.abc import Callable
from typing import Any

from partita.errors import InvalidArgument
from partita.execution.cancellation import CancellationToken, Result
from partita.options import get_config_entry


class RunOptions:
    """Options of one run. Only `terminate` has an effect; the others are onnxruntime's hints."""

    def __init__(self) -> None:
        self._token = CancellationToken()
        self._entries: dict[str, str] = {}
        self.log_severity_level = -1
        self.log_verbosity_level = 0
        self.logid = ""
        self.only_execute_path_to_fetches = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        if switch := state.pop("_switch", None):  # Format version 1.
            state["_token"] = CancellationToken()
            state["_token"].is_cancelled = switch.is_on
        vars(self).update(state)

    @property
    def terminate(self) -> bool:
        """While true, each run with these options raises `Terminated`. Any thread may set it."""
        return self._token.is_cancelled

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._token.set_cancelled(bool(value))

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return get_config_entry(self._entries, key)


def call_with_options(options: RunOptions | None, run: Callable[..., Result], *arguments: Any) -> Result:
    if options is None:
        return run(*arguments)
    if not isinstance(options, RunOptions):
        raise InvalidArgument(f"run_options has type {type(options).__name__}; expected RunOptions or None")
    return options._token.run_with_cancellation(run, *arguments)
