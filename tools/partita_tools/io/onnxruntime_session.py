"""onnxruntime sessions with telemetry off. onnxruntime is optional, so it is imported on first use."""

import os
from typing import Any


def create_onnxruntime_session(model: str | bytes, threads: int, data_directory: str = "") -> Any:
    """Create a CPU session. `data_directory` holds the external data of a model that is passed as bytes."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if data_directory:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, data_directory)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
