"""Executes PTX on the CPU, and raises `Fault` where a GPU's result would be undefined.

It checks bounds, alignment, races between warps and between blocks, copies and products in flight,
and the wait of an overlapping launch, before which only weights may be read. An instruction that it
does not know is a fault too.

It models neither time, nor the rounding of tensor cores and of approximate functions, nor races
within one warp. It sees PTX and not machine code, which `export/kernels/hazards.py` checks.
"""

from tests.support.emulator import arithmetic, matrices, transfers  # noqa: F401 (add instructions)
from tests.support.emulator.machine import Launch, run
from tests.support.emulator.memory import Fault
from tests.support.emulator.program import load, ptx_of

__all__ = ["Fault", "Launch", "load", "ptx_of", "run"]
