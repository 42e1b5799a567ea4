"""Error against time, for each setting and rival."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.accuracy.markdown import NOT_THE_SAME_SETTINGS
from benchmarks.harness.job import Json
from benchmarks.rollout import table
from runtime import files

# A label, a marker and a colour for each kind of row.
STYLES = {
    "ours": ("ours, as calibrated", "*", "#d1495b"),
    "setting": ("ours, other settings", "o", "#1f6fb4"),
    "baseline": ("paper's recipe, our engine", "s", "#333333"),
    "rival": ("paper's recipe, PyTorch", "D", "#9a9a9a"),
    "fno": ("FNO", "^", "#2a9d5c"),
}


def write(report: Json, path: Path) -> None:
    systems = report["systems"]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure(figsize=(9, 0.8 + 4 * len(systems)), layout="constrained")
        figure.suptitle(f"Error against time on {table.hardware(report)}")
        figure.supxlabel(NOT_THE_SAME_SETTINGS.replace("These ratios", "Ratios here"), size=8)
        panels = figure.subplots(len(systems), squeeze=False)[:, 0]
        for panel, system in zip(panels, systems, strict=True):
            draw(panel, system)
        with files.replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)


def draw(panel: Axes, system: Json) -> None:
    rows = [r for r in system["tables"]["speed"]["rows"] if "seconds" in r and r.get("rel_l2")]
    panel.set(
        title=f"{system['name']}: {system['trajectories']} trajectories, with standard errors",
        xlabel=f"seconds for a trajectory of {system['frames']} frames",
        ylabel="relative L2",
    )
    if not rows:
        panel.text(0.5, 0.5, "No row has both scores and a timing.", ha="center")
        return
    for kind, (label, marker, colour) in STYLES.items():
        if not (shown := [row for row in rows if row["kind"] == kind]):
            continue
        x, y = ([row[key] for row in shown] for key in ("seconds", "rel_l2"))
        errors = [row["rel_l2_standard_error"] or 0 for row in shown]
        style: Json = {"markersize": 14, "zorder": 3} if kind == "ours" else {}
        panel.errorbar(x, y, errors, fmt=marker, color=colour, lw=0.6, label=label, **style)
        for row, point in zip(shown, zip(x, y, strict=True), strict=True):
            if kind not in ("ours", "baseline"):
                text = row["name"].split(", ")[-1].removeprefix("PyTorch ")
                # Upright, since settings lie close in time. Fixed steps above, and others below.
                above = text.startswith("s = ")
                place: Json = {"ha": "right", "va": "bottom" if above else "top", "rotation": 90}
                offset = (0, 12 if above else -12)
                panel.annotate(text, point, offset, textcoords="offset points", size=7, **place)
    panel.set_xscale("log")
    panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    panel.xaxis.set_major_formatter("{x:g}")
    panel.margins(0.1)
    panel.legend()
