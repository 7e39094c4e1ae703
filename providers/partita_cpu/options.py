"""The provider name and options that the two CPU tiers share."""

NAME = "CPUExecutionProvider"

OPTION_DEFAULTS = {
    "compile": True,
    "lanes": 0,  # float32 elements per vector: 16, 8 or 4. 0 selects the widest that the processor supports.
    "arena_extend_strategy": "",  # onnxruntime's clients pass it; it has no effect here.
}
