"""Pictures of a forecast. `figures` needs matplotlib, and is imported only to draw."""

from runtime.plots.reel import Reel

__all__ = ["Reel"]
