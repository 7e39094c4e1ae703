"""The op builders, one module per operator family. `interface` describes how to write one."""

from partita.utils.packages import import_submodules
from partita_coreml.builders.interface import OpBuilder, find_builder, list_supported_ops

import_submodules(__name__)

__all__ = ["OpBuilder", "find_builder", "list_supported_ops"]
