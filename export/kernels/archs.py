"""The GPU architectures that an engine can hold code for, and which of them a GPU runs."""

import re

from runtime.backends.tensorrt import OLDEST_FOR_TENSORRT, is_at_least, other_engine
from runtime.errors import EngineError

# Not machine code but PTX, which the driver compiles for any GPU from sm_80 on.
PORTABLE = "compute_80"
HOPPER = "sm_90"
# The most shared memory that one block can have, in bytes.
SHARED_LIMITS = {
    "sm_80": 163 * 1024,
    "sm_86": 99 * 1024,
    "sm_89": 99 * 1024,
    HOPPER: 227 * 1024,
    "sm_100": 227 * 1024,
    "sm_120": 99 * 1024,
    PORTABLE: 99 * 1024,
}
ARCHS = tuple(SHARED_LIMITS)
_JETSONS = ((8, 7), (10, 1))  # NVIDIA does not promise that they run other GPUs' machine code


def archs_for(major: int, minor: int) -> list[str]:
    """Those whose code a GPU of this compute capability runs, the best last."""
    own = [f"sm_{major}{earlier}" for earlier in range(minor + 1) if (major, minor) not in _JETSONS]
    return [arch for arch in (PORTABLE, *own) if arch in ARCHS and major >= 8]


def arch_for(name: str) -> str:
    """The best one for the GPU that a user names, such as "sm_87"."""
    match = re.fullmatch(r"sm_([1-9]\d?)(\d)", name)
    if not match:
        raise EngineError(
            f"--arch takes a GPU's compute capability, such as sm_86 for 8.6, and not {name!r}"
        )
    major, minor = int(match[1]), int(match[2])
    if usable := archs_for(major, minor):
        return usable[-1]
    raise EngineError(f"dit.kernels needs a GPU of sm_80 or later. {alternatives(major, minor)}")


def alternatives(major: int, minor: int) -> str:
    """What works on a GPU that is too old for dit.kernels."""
    arch = f"sm_{major}{minor}"
    plan = "export dit.plan with full TensorRT, or " * is_at_least(arch, OLDEST_FOR_TENSORRT)
    return f"For {arch}, {plan}{other_engine(arch)}."
