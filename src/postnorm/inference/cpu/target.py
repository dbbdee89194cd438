"""The processor and the precision that the kernels are compiled for."""

import os
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    cpu_name: str
    features: str  # in LLVM's notation: "+avx2,-avx512f"
    int8: bool

    def has_feature(self, name: str) -> bool:
        return f"+{name}" in self.features.split(",")

    @property
    def supports_int8(self) -> bool:
        """Without byte multiplication instructions, int8 would be slower than float32."""
        return self.has_feature("avx2") and self.has_feature("f16c")


@cache
def detect_host_cpu() -> tuple[str, str]:
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every platform
        return llvm.get_host_cpu_name(), ""


def get_target(int8: bool) -> Target:
    """The host's processor, unless Numba's environment variables override it."""
    cpu_name, features = detect_host_cpu()
    if "NUMBA_CPU_NAME" in os.environ:
        cpu_name, features = os.environ["NUMBA_CPU_NAME"], ""
    return Target(cpu_name, os.environ.get("NUMBA_CPU_FEATURES", features), int8)


def create_target_machine(target: Target) -> llvm.TargetMachine:
    """With the relocation model that Numba uses for code that it loads into a process."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm_target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = {"x86": "static", "ppc": "pic"}.get(llvm_target.name[:3], "default")
    return llvm_target.create_target_machine(target.cpu_name, target.features, opt=2, reloc=relocation, jit=True)
