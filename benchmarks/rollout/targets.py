"""The project's speed targets, against what a run measured."""

import operator
from dataclasses import dataclass

from benchmarks.common.shapes import REFERENCE_SHAPES
from benchmarks.harness.job import Json

ALL_COUNTS = (1, 8, 120)
COMPILED = ("compile-fp16", "compile-fp32", "compile-bf16")


@dataclass(frozen=True)
class Target:
    hardware: str  # "H100" or "CPU"
    figure: str  # a key of `figures`
    at_least: bool
    limit: float
    counts: tuple[int, ...]
    shapes: tuple[str, ...] = REFERENCE_SHAPES

    def judge(self, value: float | None, noisy: float | None) -> str:
        """If `value` is only a bound, a noisy estimate may doubt a miss, and never gives a hit."""
        holds = operator.ge if self.at_least else operator.lt
        if value is None:
            return "not measured"
        if holds(value, self.limit):
            return "met"
        return "inconclusive" if noisy is not None and holds(noisy, self.limit) else "missed"


TARGETS = (
    Target("H100", "speed-up over torch.compile", True, 2.5, (1,)),
    Target("H100", "speed-up over eager", True, 10, (1,)),
    Target("H100", "speed-up over torch.compile", True, 2, (120,)),
    Target("H100", "% outside the network", False, 3, (1, 120)),
    Target("H100", "adaptive rate, % of fixed", True, 90, (120,)),
    Target("H100", "memory, MB", False, 1000, (120,), ("tokens-640",)),
    Target("H100", "memory, MB", False, 3000, (120,), ("tokens-2560",)),
    Target("H100", "start-up, s", False, 2, (1,)),
    Target("CPU", "speed-up over torch.compile", True, 2, ALL_COUNTS),
    Target("CPU", "speed-up over openvino", True, 1, ALL_COUNTS),
)


def of_case(entries: list[Json], shape: str, trajectories: int) -> list[Json]:
    return [e for e in entries if (e["shape"], e["trajectories"]) == (shape, trajectories)]


def our_fastest(rows: list[Json]) -> Json | None:
    timed = [row for row in rows if row["ours"] and "median_ms" in row]
    return min(timed, key=lambda row: row["median_ms"], default=None)


def add_speed_ups(rows: list[Json]) -> None:
    """How many times faster our fastest engine is than each other row of its case."""
    for row in rows:
        best = our_fastest(of_case(rows, row["shape"], row["trajectories"]))
        if best and "median_ms" in row:
            row["our_speed_up"] = row["median_ms"] / best["median_ms"]


def figures(report: Json, shape: str, trajectories: int) -> dict[str, float]:
    """Those that the run measured, for our fastest engine."""
    rows = of_case(report["rows"], shape, trajectories)
    best = our_fastest(rows)
    if best is None:
        return {}
    found = {"memory, MB": best["memory_mb"], "start-up, s": best["startup_s"]}
    speed_ups = {row["contender"]: row["our_speed_up"] for row in rows if "our_speed_up" in row}
    found |= {f"speed-up over {name}": value for name, value in speed_ups.items()}
    # The faster form is known only when every form has run.
    forms = COMPILED[1:] if report["machine"]["device"] == "cpu" else COMPILED[:1]
    if all(form in speed_ups for form in forms):
        found["speed-up over torch.compile"] = min(speed_ups[form] for form in forms)
    for study in of_case(report["studies"], shape, trajectories):
        if "no_network_share" in study:
            found["% outside the network"] = 100 * study["no_network_share"]
        if "exposed_share" in study:
            found["% outside the network, noisy"] = 100 * study["exposed_share"]
        if "adaptive_share" in study:
            found["adaptive rate, % of fixed"] = 100 * study["adaptive_share"]
    return found


def assess(report: Json) -> list[Json]:
    """A verdict for each target and case. A figure from other hardware counts for nothing."""
    machine = report["machine"]
    at_hand = {"CPU": machine["device"] == "cpu", "H100": "H100" in (machine["gpu"] or "")}
    verdicts = []
    for target in TARGETS:
        for shape in target.shapes:
            for count in target.counts:
                found = figures(report, shape, count) if at_hand[target.hardware] else {}
                value = found.get(target.figure)
                noisy = found.get(f"{target.figure}, noisy")
                verdicts.append(
                    {
                        "hardware": target.hardware,
                        "figure": target.figure,
                        "target": f"{'>=' if target.at_least else '<'} {target.limit:g}",
                        "shape": shape,
                        "trajectories": count,
                        "value": value,
                        "verdict": target.judge(value, noisy),
                    }
                )
    return verdicts
