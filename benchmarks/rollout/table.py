"""A report as text."""

import itertools
from collections.abc import Callable, Sequence

from benchmarks.harness.job import Json

# A heading, a row's key and its format.
COLUMNS = (
    ("frames/s", "frames_per_s", "{:.5g}"),
    ("ms/window", "median_ms", "{:.5g}"),
    ("quartiles", "quartiles_ms", "{0[0]:.5g}-{0[1]:.5g}"),
    ("rollouts timed", "rollouts", "{}"),
    ("our speed-up", "our_speed_up", "{:.2f}x"),
    ("of peak matmul", "matrix_share", "{:.1%}"),
    ("memory MB", "memory_mb", "{:.0f}"),
    ("start-up s", "startup_s", "{:.2f}"),
    ("error vs fp32", "error", "{:.1e}"),
)
STUDY_COLUMNS = (
    ("outside the network", "no_network_share", "{:.2%}"),
    ("independent of DDIM steps", "exposed_share", "{:.2%}"),
    ("adaptive/fixed rate", "adaptive_share", "{:.1%}"),
    ("mean step", "adaptive_mean_step", "{:.2f}"),
    ("windows per trajectory", "adaptive_windows", "{0[0]}-{0[1]}"),
)


def hardware(report: Json) -> str:
    machine = report["machine"]
    return machine["gpu"] or f"{machine['cpu']}, threads: {machine['threads']}"


def case_name(entry: Json) -> str:
    return f"{entry['shape']} x {entry['trajectories']}"


def render(report: Json) -> str:
    rates = (f"{name} {rate:.3g}" for name, rate in report["matrix_tflops"].items())
    lines = [
        hardware(report),
        ", ".join(f"{name} {version}" for name, version in report["machine"]["versions"].items()),
        f"Peak matmul rate as measured, TFLOP/s: {', '.join(rates)}",
        f"{report['samples']} samples and {report['ddim_steps']} DDIM steps for each window, "
        "with every frame accepted. Each case is named as shape x trajectories.",
    ]
    for name, group in itertools.groupby(report["rows"], case_name):
        rows = list(group)
        lines += ["", f"{name}, windows per rollout: {rows[0]['windows']}"]
        lines += _grid(rows, lambda row: row["contender"], COLUMNS)
    if report["studies"]:
        lines += [
            "",
            "Our fastest engine: time outside the network, and adaptive against fixed steps",
        ]
        lines += _grid(
            report["studies"], lambda s: f"{case_name(s)}, {s['contender']}", STUDY_COLUMNS
        )
    lines += ["", "Targets"]
    for name, group in itertools.groupby(
        report["targets"], lambda t: f"{t['hardware']}: {t['figure']} {t['target']}"
    ):
        measured = [t for t in group if t["value"] is not None]
        verdicts = [f"{case_name(t)}: {t['value']:.4g}, {t['verdict']}" for t in measured]
        lines.append(f"  {name:44}{'; '.join(verdicts) or 'not measured'}")
    if report["skipped"]:
        lines += ["", "Not run", *(f"  {reason}" for reason in report["skipped"])]
    return "\n".join(lines)


def values(entry: Json, columns: Sequence[tuple[str, str, str]]) -> list[str]:
    return ["-" if entry.get(key) is None else form.format(entry[key]) for _, key, form in columns]


def remark(entry: Json) -> str:
    return f"FAILED: {entry['failure']}" if "failure" in entry else entry.get("settings", "")


def _grid(
    entries: list[Json], label: Callable[[Json], str], columns: Sequence[tuple[str, str, str]]
) -> list[str]:
    cells = [["", *(heading for heading, _, _ in columns)]]
    cells += [[label(entry), *values(entry, columns)] for entry in entries]
    notes = ["", *map(remark, entries)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return [
        "  ".join(["", row[0].ljust(first), *map(str.rjust, row[1:], widths), note]).rstrip()
        for row, note in zip(cells, notes, strict=True)
    ]
