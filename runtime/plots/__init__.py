"""Pictures of a forecast. `figures` needs matplotlib, and is imported only to draw."""

from runtime.plots.plot_data import PlotData

__all__ = ["PlotData"]
