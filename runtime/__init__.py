"""Adaptive rollouts of diffusion-model PDE surrogates.

The public names are listed in `runtime.api`. They are imported on first use, so that
`diffusion-rollout --help` waits for no library.
"""

import importlib.util
from typing import TYPE_CHECKING

from runtime import interrupts  # noqa: F401  (before any import that takes time)

if TYPE_CHECKING:
    from runtime.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.isidentifier() and importlib.util.find_spec(f"runtime.{name}"):
            return importlib.import_module(f"runtime.{name}")
        api = importlib.import_module("runtime.api")
        if name not in (*api.__all__, "__all__"):
            raise AttributeError(f"module 'runtime' has no attribute {name!r}")
        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
