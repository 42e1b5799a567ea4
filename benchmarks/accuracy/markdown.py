"""A report as Markdown."""

import re
from collections.abc import Callable, Sequence

from benchmarks.accuracy.compare import CORRELATION
from benchmarks.harness.job import Json
from benchmarks.rollout import table

Column = tuple[str, Callable[[Json], str]]
NOT_THE_SAME_SETTINGS = (
    "These ratios compare two models with different settings. To compare runtimes on one model "
    "with the same settings, use the rollout benchmark."
)


def number(key: str, form: str) -> Callable[[Json], str]:
    def cell(row: Json) -> str:
        value, error = row.get(key), row.get(f"{key}_standard_error")
        text = "" if value is None else format(value, form)
        return f"{text} ± {error:.2g}" if error and form == ".4g" else text

    return cell


def difference(key: str) -> Callable[[Json], str]:
    def cell(row: Json) -> str:
        found = row.get(f"{key}_difference", {})
        if found.get("low") is None:
            return ""
        return "{mean:+.2g} ({low:+.2g} to {high:+.2g})".format(**found)

    return cell


def with_difference(heading: str, key: str, form: str) -> list[Column]:
    return [(heading, number(key, form)), ("Difference", difference(key))]


ERROR = with_difference("Rel. L2", "rel_l2", ".4g")
STEP = [
    ("Mean step", number("mean_step", ".2f")),
    ("Diverged", lambda r: f"{r.get('diverged') or ''}"),
]
SPECTRUM = with_difference("Spectrum distance", "spectrum_distance", ".3g")
TRACKING = with_difference("Uncertainty-error correlation", CORRELATION, ".3f")
RATE = [("Frames/s", number("frames_per_s", ".1f"))]
TIMES = [
    ("Network, s", number("network_s", ".3g")),
    ("Step selection and all else, s", number("rest_s", ".2g")),
    ("Total, s", number("total_s", ".3g")),
]
LAYOUTS: dict[str, tuple[str, Sequence[Column]]] = {
    "1": (
        "Table 1: long rollouts",
        [*ERROR, *with_difference("T>0.9", "t_above_0_9", ".3f"), *STEP],
    ),
    "2": ("Table 2: ablations", [*ERROR, *STEP]),
    "3": ("Table 3: samples", [*ERROR, *STEP]),
    "4": ("Table 4: DDIM steps", [*ERROR, *SPECTRUM, *TRACKING, *STEP]),
    "5": ("Table 5: time for all the trajectories", TIMES),
    "short": ("Short windows, with differences from Eq. 5", [*ERROR, *STEP, *RATE]),
    "speed": (
        "Speed and accuracy, with differences from the paper's recipe",
        [*ERROR, *SPECTRUM, *TRACKING, *STEP, *RATE],
    ),
    "shifts": (
        "Trust on inputs that differ from the training data",
        [
            ("Inputs rejected as unlike the training data", number("strayed_fraction", ".0%")),
            ("Frames trusted", number("trusted_fraction", ".1%")),
            ("Trusted frames within the tolerance", number("trusted_within_tolerance", ".0%")),
        ],
    ),
}


def plain(text: str) -> str:
    """So that a file's name is not read as markup."""
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(text.split()))


def render(report: Json) -> str:
    lines = [
        f"On {table.hardware(report)}. ± is a standard error. A difference is the row minus our "
        "calibrated default (or what the heading names), with its paired 95% interval. Times are "
        "estimates: a rate measured on a few trajectories, scaled to the work of all the rollouts."
    ]
    for system in report["systems"]:
        sizes = "{trajectories} trajectories, {given} frames given and {frames} predicted"
        lines += ["", f"## {plain(system['name'])}", ""]
        lines += [f"{sizes.format(**system)}: {plain(system['source'])}.", ""]
        lines += [describe(role, model) for role, model in system["models"].items()]
        for name, found in system["tables"].items():
            title, columns = LAYOUTS[name]
            parts = [grid(found["rows"], columns), found.get("note")]
            parts += [departures(found["departures"])] if found.get("departures") else []
            parts += [verdict(found["verdict"])] if "verdict" in found else []
            lines += ["", f"### {title}", *(f"\n{part}" for part in parts if part)]
    return "\n".join(lines)


def describe(role: str, model: Json) -> str:
    minutes, settings = model["training_minutes"], model.get("settings", {})
    facts = [model["backend"], *([] if minutes is None else [f"trained for {minutes} minutes"])]
    if settings:
        rule = f"s = {settings['step']}" if settings["step"] else f"τ = {settings['tau']:.3g}"
        facts += [f"S = {settings['ddim_steps']}", rule]
        facts += ["short windows"] if settings["short_windows"] else []
    return f"- {role}: {plain(model['name'])} ({', '.join(facts)})"


def grid(rows: Sequence[Json], columns: Sequence[Column]) -> str:
    """Without the columns that are empty."""
    if not rows:
        return ""
    shown = [("", lambda row: row["name"]), *(c for c in columns if any(map(c[1], rows)))]
    cells = [[heading for heading, _ in shown], ["---"] * len(shown)]
    cells += [[cell(row) for _, cell in shown] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def departures(found: Json) -> str:
    names = ("windows_departing", "trajectories_departing", "work_saved")
    return (
        "Short windows take a different step from the paper's Eq. 5 in {:.1%} of windows and in "
        "{:.0%} of trajectories. The network predicts {:.0%} fewer frames."
    ).format(*(found[name] or 0 for name in names))


def verdict(found: Json) -> str:
    answers = {True: "yes", False: "NO", None: "not known"}
    lines = [
        f"- At least 40 trajectories: {answers[found['enough_trajectories']]}",
        "- Error no worse than the baseline's, within the 95% interval: "
        f"{answers[found['error_no_worse']]}",
        "- Spectrum no worse than the baseline's, within the 95% interval: "
        f"{answers[found['spectrum_no_worse']]}",
        f"- Uncertainty-error correlation of at least 0.9: {answers[found['correlation_holds']]}",
    ]
    if speed_ups := found["other_model_speed_up"]:
        label = "at equal accuracy" if found["equal_accuracy"] else "(equal accuracy is NOT shown)"
        ratios = "; ".join(f"{ratio:.1f}x against {name}" for name, ratio in speed_ups.items())
        lines += ["", f"**Speed-up {label}:** {ratios}. {NOT_THE_SAME_SETTINGS}"]
    return "\n".join(lines)
