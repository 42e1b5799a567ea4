"""A report as a picture: frames per second, in one panel for each shape and count."""

from pathlib import Path

from benchmarks.harness.job import Json
from benchmarks.rollout import table, targets
from runtime import files

SUFFIXES = (".png", ".svg", ".pdf")
OURS, RIVALS = "#1f6fb4", "#9a9a9a"


def write(report: Json, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = report["rows"]
    shapes, counts, names = (
        list(dict.fromkeys(row[key] for row in rows))
        for key in ("shape", "trajectories", "contender")
    )
    size = (2 + 3.6 * len(counts), 0.6 + len(shapes) * (1 + 0.28 * len(names)))
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(
        f"{table.hardware(report)}. {report['samples']} samples, {report['ddim_steps']} DDIM steps"
    )
    for shape, panels in zip(
        shapes, figure.subplots(len(shapes), len(counts), squeeze=False), strict=True
    ):
        for count, panel in zip(counts, panels, strict=True):
            case = targets.of_case(rows, shape, count)
            if not case:
                panel.set_axis_off()
                continue
            rates = [row.get("frames_per_s", 0) for row in case]
            colours = [OURS if row["ours"] else RIVALS for row in case]
            bars = panel.barh([row["contender"] for row in case], rates, color=colours)
            panel.bar_label(bars, [_label(rate) for rate in rates], padding=3, fontsize=8)
            panel.set(
                title=table.case_name(case[0]),
                xlabel="frames per second",
                xlim=(0, 1.2 * max(rates) or 1),
            )
            panel.invert_yaxis()
            panel.tick_params(labelleft=count == counts[0])
            panel.spines[["top", "right"]].set_visible(False)
    with files.replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)


def _label(rate: float) -> str:
    if not rate:
        return "failed"
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
