"""Build a specialization's ML Program and save it as a package."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from partita.ir import dtypes
from partita.ir.graph import Node, Value
from partita.provider import Declined
from partita.utils.locks import create_lock, defer_fork
from partita.utils.signals import reraise_signal_exception
from partita_coreml import tensor_types
from partita_coreml.builders import OpBuilder
from partita_coreml.conversion.specialization import Specialization
from partita_coreml.lazy_import import import_coremltools
from partita_coreml.mil import Mil, Var

# Several default passes change results: they fuse `c - x @ w` and `c / conv(x)` into incorrect layers, remove the
# floor of a division by 1, and deduplicate constants that are only approximately equal. A pass that is omitted here
# is also omitted from the back end's pipeline.
PASSES = ("common::dead_code_elimination",)

_BUILDER_LOCK = create_lock()  # MIL's builder keeps its state in globals.


def save_package(
    specialization: Specialization,
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    precision: str,
    path: Path,
) -> tuple[list[str], list[str]]:
    """Save the package at `path`. Return its input and output names, in which coremltools renames reserved words."""
    ct = import_coremltools()
    float_type = dtypes.FLOAT16 if precision == "float16" else dtypes.FLOAT32
    with _BUILDER_LOCK, _disable_progress_bars():
        model = ct.convert(
            _build_program(specialization, inputs, outputs, float_type),
            source="milinternal",
            convert_to="mlprogram",
            minimum_deployment_target=ct.target.macOS13,
            compute_precision=ct.precision.FLOAT32,  # This leaves the program's dtypes unchanged.
            pass_pipeline=ct.PassPipeline(list(PASSES), "partita"),
            package_dir=str(path),
            skip_model_load=True,
        )
    return list(model.input_description), list(model.output_description)


@contextlib.contextmanager
def _disable_progress_bars() -> Iterator[None]:
    """Patch out tqdm in the pass pipeline. coremltools has no option for this, and tqdm's is process-wide."""
    with defer_fork():
        from coremltools.converters.mil.mil.passes import pass_pipeline

    original, pass_pipeline.tqdm = pass_pipeline.tqdm, lambda passes, **_: passes
    try:
        yield
    finally:
        pass_pipeline.tqdm = original


def _build_program(
    specialization: Specialization, inputs: Mapping[str, Value], outputs: Mapping[str, Value], float_type: np.dtype
) -> Any:
    with defer_fork():
        from coremltools.converters.mil.mil import Builder, Function, Program, types

    placeholders = {}
    for name, value in inputs.items():
        info = specialization.get_info(value)
        dtype = types.numpy_type_to_builtin_type(tensor_types.get_feature_dtype(info))
        placeholders[name] = Builder.placeholder(tensor_types.get_program_shape(info.dims), dtype)
    with Function(placeholders, opset_version=import_coremltools().target.macOS13) as function:
        program_builder = _ProgramBuilder(specialization, Mil(Builder, types.nptype_from_builtin, float_type))
        for name, value in inputs.items():
            program_builder.define_value(value, function.inputs[name])
        for node, builder in specialization.node_builders:
            program_builder.add_node(node, builder)
        function.set_outputs([program_builder.add_output(name, value) for name, value in outputs.items()])
    program = Program()
    program.add_function("main", function)
    return program


class _ProgramBuilder:
    """Adds nodes to a program, and maps each ONNX value to its MIL variable."""

    def __init__(self, specialization: Specialization, mil: Mil) -> None:
        self._get_info, self._mil = specialization.get_info, mil
        self._variables: dict[Value, Var] = {}

    def define_value(self, value: Value, variable: Var) -> None:
        info, mil = self._get_info(value), self._mil
        if info.constant is None and info.dtype is not None:
            typed = mil.cast(variable, mil.get_storage_dtype(info.dtype))
            self._variables[value] = mil.reshape(typed, info.dims)

    def _get_variable(self, value: Value | None) -> Var | None:
        if value is None or 0 in self._get_info(value).dims:
            return None
        constant = self._get_info(value).constant
        if value not in self._variables and constant is not None:
            self._variables[value] = self._mil.add_constant(constant)
        return self._variables[value]

    def add_node(self, node: Node, builder: OpBuilder) -> None:
        static_inputs = builder.get_static_inputs(node)
        operands = [
            self._get_info(static_inputs[position]).constant if position in static_inputs else self._get_variable(value)
            for position, value in enumerate(node.inputs)
        ]
        try:
            results = builder.add_operations(self._mil, node, operands)
            for value, result in zip(node.outputs, results, strict=False):
                self.define_value(value, result)
        except Declined as declined:
            raise Declined(str(declined), [node]) from None
        except Exception as error:
            reraise_signal_exception(error)
            reason = f"coremltools cannot build it: {type(error).__name__}: {error}"
            raise Declined(reason, [node], is_failure=True) from error

    def add_output(self, name: str, value: Value) -> Var:
        """Add an identity operation, because an output can also be an input or another output."""
        feature = self._mil.cast(self._get_variable(value), tensor_types.get_feature_dtype(self._get_info(value)))
        return self._mil.identity(feature, name=name)
