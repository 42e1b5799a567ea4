"""A forecast as a page of moments, or as an animation."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from PIL import Image

from runtime import files
from runtime.engine.trust import Withheld
from runtime.plots.plot_data import PlotData

INK, FAINT, BLUE, RED, GREEN = "#30343b", "#9aa0a8", "#1f6fb4", "#d1495b", "#e3f2e6"
STYLE: Any = {
    "text.parse_math": False,  # names and units are not formulas
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": INK,
    "text.color": INK,
    **{f"{axis}tick.color": FAINT for axis in "xy"},
    **{f"{axis}tick.labelcolor": INK for axis in "xy"},
}
MOMENTS = 6  # on a page
LETTERS_ALONG = 16  # the side of a square field there
LEVELS = 16  # of a colour map in an animation, which compresses far better than a smooth one
FRAME_MS, LAST_FRAME_MS = 70, 1500


def write(plot_data: PlotData, path: Path) -> None:
    kind = path.suffix[1:].lower()
    with matplotlib.rc_context(STYLE), files.replacing(path) as partial:
        if kind == "gif":
            first, *rest = animation(plot_data)
            durations = [FRAME_MS] * len(rest) + [LAST_FRAME_MS]
            first.save(partial, kind, save_all=True, append_images=rest, duration=durations, loop=0)
        else:
            page(plot_data).savefig(partial, format=kind, dpi=110)


def page(plot_data: PlotData) -> Figure:
    """A column for each moment, and a row for each channel's forecast, truth and error."""
    last = max(np.flatnonzero(np.isfinite(plot_data.forecast).any(axis=(1, 2, 3))), default=0)
    moments = np.unique(np.linspace(0, last, MOMENTS).round().astype(int))
    rows = [
        (c, *view) for c in range(plot_data.forecast.shape[1]) for view in _views(plot_data, c, 256)
    ]
    heights = (0.3 + len(rows) * (0.08 + 1.25 * _aspect(plot_data)), 2.1)
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
    grid = top.subplots(len(rows), len(moments), squeeze=False)
    for panels, (channel, name, fields, style) in zip(grid, rows, strict=True):
        images = [
            _field(p, plot_data, fields[m], style) for p, m in zip(panels, moments, strict=True)
        ]
        lines = textwrap.wrap(_title(plot_data, channel), int(LETTERS_ALONG * _aspect(plot_data)))
        panels[0].set_ylabel("\n".join([*lines, name]))
        _colour_bar(top, images[0], panels)
    for panel, moment in zip(grid[0], moments, strict=True):
        panel.set_title(f"frame {plot_data.times[moment] + 1}")
    panels = bottom.subplots(1, 2 + _has_truth(plot_data))
    _curves(panels, plot_data)
    for panel in panels:
        panel.set_xlabel("predicted frame")
    return figure


def animation(plot_data: PlotData) -> Iterator[Image.Image]:
    """Each channel's fields above the curves: in a row, or in a column if that is less tall."""
    channels = plot_data.forecast.shape[1]
    views = [(c, *view) for c in range(channels) for view in _views(plot_data, c, LEVELS)]
    rows, columns = sorted([channels, len(views) // channels])
    heights = (rows * (0.35 + min(5.8 / columns, 2.4) * _aspect(plot_data)), 1.85)
    figure = Figure(figsize=(8, sum(heights)), dpi=100, layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
    grid, images = top.subplots(rows, columns, squeeze=False), []
    places = (grid if rows == channels else grid.T).flat
    for panel, (channel, name, fields, style) in zip(places, views, strict=True):
        images.append(_field(panel, plot_data, fields[0], style))
        panel.set_title(f"{name}: {_title(plot_data, channel)}" if name == "forecast" else name)
        _colour_bar(top, images[-1], [panel])
    panels = bottom.subplots(1, 2 + _has_truth(plot_data))
    _curves(panels, plot_data)
    cursors = [panel.axvline(1, color=INK, linewidth=0.8) for panel in panels]
    counter = bottom.supxlabel("predicted frame", fontsize=9)

    # All that stands still is drawn once.
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    figure.set_layout_engine("none")
    palette = _palette(_picture(canvas), images)
    moving: list[Artist] = [*images, *cursors, counter]
    for artist in moving:
        artist.set_visible(False)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    for moment, time in enumerate(plot_data.times):
        canvas.restore_region(background)
        for image, (_, _, fields, _) in zip(images, views, strict=True):
            image.set_data(fields[moment].T)
        for cursor in cursors:
            cursor.set_xdata([time + 1] * 2)
        counter.set_text(f"predicted frame {time + 1}")
        for artist in moving:
            artist.set_visible(True)
            figure.draw_artist(artist)
        yield _picture(canvas).quantize(palette=palette, dither=Image.Dither.NONE)


def _views(
    plot_data: PlotData, channel: int, levels: int
) -> list[tuple[str, np.ndarray, dict[str, Any]]]:
    """Names, fields (time, x, y) and their colours."""

    def colours(name: str, low: float, high: float) -> dict[str, Any]:
        return {"cmap": matplotlib.colormaps[name].resampled(levels), "vmin": low, "vmax": high}

    forecast = plot_data.forecast[:, channel]
    style = colours("viridis", *_limits(forecast))
    if plot_data.truth is None or not _has_truth(plot_data):
        return [("forecast", forecast, style)]
    truth = plot_data.truth[:, channel]
    style = colours("viridis", *_limits(truth if np.isfinite(truth).all() else forecast))
    error = np.abs(forecast.astype(np.float64) - truth).astype(np.float32)
    errors = colours("magma", 0, _limits(error)[1])
    return [("forecast", forecast, style), ("truth", truth, style), ("|error|", error, errors)]


def _limits(fields: np.ndarray) -> tuple[float, float]:
    """Those of most frames, so that a few wild ones do not wash the others out."""
    finite = fields[np.isfinite(fields).all(axis=(1, 2))]
    if not len(finite):
        return 0.0, 1.0
    low = np.quantile(finite.min(axis=(1, 2)), 0.05, method="lower")
    return float(low), float(np.quantile(finite.max(axis=(1, 2)), 0.95, method="higher"))


def _has_truth(plot_data: PlotData) -> bool:
    return plot_data.truth is not None and bool(np.isfinite(plot_data.truth).any())


def _aspect(plot_data: PlotData) -> float:
    return min(max(plot_data.aspect, 0.4), 2.0)


def _title(plot_data: PlotData, channel: int) -> str:
    name, units = plot_data.labels.channels[channel], plot_data.labels.units[channel]
    text = "".join(c if c.isprintable() else " " for c in name + (f" [{units}]" if units else ""))
    return text if len(text) <= 24 else f"{text[:23]}…"


def _field(panel: Axes, plot_data: PlotData, field: np.ndarray, style: dict[str, Any]) -> AxesImage:
    panel.set(xticks=[], yticks=[], facecolor="#f1f2f4")
    panel.spines[:].set_visible(False)
    smooth: Any = {"interpolation": "bilinear", "interpolation_stage": "data"}
    return panel.imshow(
        field.T, origin="lower", extent=(0, 1, 0, _aspect(plot_data)), **smooth, **style
    )


def _colour_bar(figure: SubFigure, image: AxesImage, panels: Sequence[Axes]) -> None:
    """As high as the field, whatever room the layout gives that."""
    place = panels[-1].inset_axes((1.04, 0, 0.05, 1))
    bar = figure.colorbar(image, cax=place, ticks=MaxNLocator(3))
    bar.outline.set_visible(False)
    place.tick_params(labelsize=8, length=2)


def _curves(panels: Sequence[Axes], plot_data: PlotData) -> None:
    edges = (
        np.minimum(np.arange(len(plot_data.curve("step")) + 1) * plot_data.span, plot_data.frames)
        + 0.5
    )
    uncertainty, step = panels[:2]
    uncertainty.stairs(
        plot_data.curve("uncertainty"), edges, baseline=None, color=BLUE, linewidth=1.2
    )
    highest = np.nanmax([0, *plot_data.curve("uncertainty")])
    if plot_data.tau is not None and 0 < plot_data.tau < 2 * highest:
        uncertainty.axhline(plot_data.tau, color=RED, linewidth=0.8, linestyle="--")
        place = uncertainty.get_yaxis_transform()
        uncertainty.text(1.01, plot_data.tau, "τ", color=RED, va="center", transform=place)
    step.stairs(plot_data.curve("step"), edges, baseline=None, color=BLUE, linewidth=1.2)
    step.set_ylim(top=plot_data.future * 1.08)
    step.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    for panel in panels[2:]:
        panel.plot(plot_data.times + 1, plot_data.error, color=RED, linewidth=1.2)
    # Trust is never regained, so it is one span.
    trusted = np.nansum(plot_data.curve("trusted") * np.diff(edges))
    error = "relative L2 error" + ", worst field" * (len(plot_data.labels.channels) > 1)
    for panel, title in zip(panels, ("uncertainty", "step (frames accepted)", error), strict=False):
        if trusted:
            panel.axvspan(0.5, trusted + 0.5, color=GREEN, linewidth=0, zorder=0)
        panel.set(title=title, xlim=(0.5, plot_data.frames + 0.5), ylim=(0, None))
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if trusted:
        step.text(0.02, 0.04, "trusted", color="#3c8a55", fontsize=8, transform=step.transAxes)
    if plot_data.withheld:
        ended = f"Trust ends after frame {round(trusted)}" if trusted else "No frame is trusted"
        colour = INK if plot_data.withheld == Withheld.UNCERTAIN else RED
        figure: Any = step.figure
        figure.suptitle(f"{ended}: {plot_data.withheld.text}.", color=colour, fontsize=9)


def _picture(canvas: FigureCanvasAgg) -> Image.Image:
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _palette(picture: Image.Image, images: Sequence[AxesImage]) -> Image.Image:
    """One for all the frames, so that what stands still is stored once."""
    maps = {image.cmap.name: image.cmap(np.arange(LEVELS), bytes=True) for image in images}
    exact = np.concatenate(list(maps.values()))[:, :3].ravel().tolist()
    others = picture.quantize(64, Image.Quantize.MAXCOVERAGE).getpalette() or []
    palette = Image.new("P", (1, 1))
    palette.putpalette([255, 255, 255, *exact, *others])
    return palette
