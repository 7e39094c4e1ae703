"""The processor properties that kernels depend on."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from partita.errors import InvalidArgument


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    lanes: int  # float32 elements in a vector register.
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has_feature(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def converts_float16(self) -> bool:
        return not self.is_x86 or self.has_feature("f16c")

    @property
    def multiplies_bfloat16(self) -> bool:
        return self.has_feature("avx512bf16" if self.is_x86 else "bf16")

    @property
    def has_vnni(self) -> bool:
        return self.has_feature("avx512vnni") or (self.has_feature("avxvnni") and self.lanes < 16)

    @property
    def int8_operand_dtype(self) -> np.dtype | None:
        """The dtype that the dot-product instructions multiply by int8, or None if there are none."""
        if self.is_x86:  # Without VNNI, the 16-bit multiply-add is used.
            return np.dtype(np.uint8)
        return np.dtype(np.int8) if self.has_feature("dotprod") else None

    @property
    def has_spare_adders(self) -> bool:
        """Whether vector additions have their own execution units, as many as multiplications have."""
        return self.cpu.startswith("znver") and self.lanes == 16


NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", lanes=4, registers=32)


@cache
def get_host_target(lanes: int = 0) -> Target:
    """Describe the host processor, restricted to vectors of `lanes` float32 elements unless that is 0."""
    triple, features = llvm.get_process_triple(), dict(llvm.get_host_cpu_features())
    is_x86 = triple.startswith("x86_64")
    widest = 16 if features.get("avx512vl") else 8 if features.get("avx2") else 4
    if lanes not in (0, 4, 8, 16) or lanes > widest:
        raise InvalidArgument(f"option 'lanes' is {lanes}; expected 0, 4, 8 or 16, and at most {widest} here")
    lanes = lanes or widest
    if is_x86 and lanes < widest:
        features = {name: on and not name.startswith(("avx512", "avx10")) for name, on in features.items()}
    if is_x86:
        # Intel's tuning would otherwise split each 512-bit vector in two.
        features["prefer-256-bit"] = False
    flags = ",".join(("+" if on else "-") + name for name, on in sorted(features.items()))
    registers = 16 if is_x86 and lanes < 16 else 32
    return Target(triple, llvm.get_host_cpu_name(), flags, lanes, registers)
