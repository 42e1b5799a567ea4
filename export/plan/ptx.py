"""Our Triton attention as PTX that TensorRT can launch. This module needs no TensorRT."""

import re
from dataclasses import dataclass

from export.kernels.compiler import Kernel, compile_kernel
from runtime.errors import EngineError

# A kernel must ask for more shared memory than this, and a plugin has no way to ask.
SHARED_LIMIT = 48 * 1024


@dataclass(frozen=True)
class Launch:
    ptx: str
    symbol: str
    threads: int
    shared: int  # bytes


def compile_plugin(kernel: Kernel, symbol: str, arch: str) -> Launch:
    """The kernels of one plan each need a `symbol` of their own."""
    compiled = compile_kernel(kernel, arch)
    if compiled.shared > SHARED_LIMIT:
        raise EngineError(
            f"attention with heads of {kernel.constants['HEAD_SIZE']} needs {compiled.shared} "
            f"bytes of shared memory, and a TensorRT plugin gets {SHARED_LIMIT}"
        )
    # The check for register races has seen our assembler's code, and TensorRT will make its own.
    if re.search(r"wgmma\.wait_group\S*\s+[1-9]", compiled.ptx):
        raise EngineError("the attention kernel leaves a product running, which is not safe here")
    # TensorRT passes the inputs, then any scalars, then the output.
    ptx = strip_parameters(compiled.ptx, len(kernel.types))
    ptx = re.sub(rf"\b{compiled.symbol}(?=\b|_param_)", symbol, ptx)
    return Launch(ptx, symbol, compiled.threads, compiled.shared)


def strip_parameters(ptx: str, count: int) -> str:
    """Keep the kernel's first `count` parameters. Triton's scratch pointers follow those."""
    start = ptx.index("(", ptx.index(".entry")) + 1
    end = ptx.index(")", start)
    parameters = ptx[start:end].split(",")
    for name in (parameter.split()[-1] for parameter in parameters[count:]):
        if re.search(rf"\b{name}\b", ptx[end:]):
            raise EngineError(f"the attention kernel reads {name}, which TensorRT does not pass")
    return f"{ptx[:start]}{','.join(parameters[:count]).rstrip()}\n{ptx[end:]}"
