"""The results as Markdown, ready for the docs."""

from collections.abc import Iterable, Sequence

from benchmarks.gpu.results import TILES
from benchmarks.harness.job import DDIM_STEPS, SAMPLES, Json
from benchmarks.rollout import table

REHEARSAL = (
    "This is a rehearsal on the CPU. Nothing ran on a GPU, and nothing is timed. dit.kernels ran "
    "in Triton's interpreter, dit.onnx stood in for it in rollouts, and the rival was not compiled."
)
RACES = {"race": "The race", "race-again": "The race with the tuned tiles"}
# A second race's rival starts from a warm cache, so its start-up says little.
LEFT_OUT = {"race": ("rollouts",), "race-again": ("rollouts", "startup_s")}


def render(results: Json, order: Iterable[str], tiles_checksum: str | None) -> str:
    stages = {name: results["stages"][name] for name in order if name in results["stages"]}
    lines = [f"# Results on the {results['gpu']}"]
    if results["rehearsal"]:
        lines = ["# A rehearsal", "", REHEARSAL]
    # Stages that were run apart may have had other versions.
    for machine in dict.fromkeys(_machine(stage["machine"]) for stage in stages.values()):
        lines += ["", machine]
    summary = [
        (name, stage["status"], f"{stage['seconds']:.0f} of {stage['limit']:.0f}", stage["detail"])
        for name, stage in stages.items()
    ]
    lines += _table(("Stage", "Result", "Seconds used", "Detail"), summary)
    checks = [
        (name, title, check["status"], check["detail"])
        for name, stage in stages.items()
        for title, check in stage.get("checks", {}).items()
    ]
    lines += ["", "## Checks", *_table(("Stage", "Check", "Result", "Detail"), checks)]
    for name, stage in stages.items():
        if "race" in stage:
            lines += ["", f"## {RACES[name]}", *_race(stage["race"], LEFT_OUT[name])]
        if stage.get("tiles", {}).get("checksum", tiles_checksum) != tiles_checksum:
            lines += ["", f"{TILES} has changed since this race. Run the stage {name} once more."]
    return "\n".join(lines) + "\n"


def _machine(machine: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['cpu']}, threads: {machine['threads']}. {versions}."


def _race(report: Json, left_out: Sequence[str]) -> list[str]:
    def entries(found: list[Json], columns: Sequence[tuple[str, str, str]]) -> list[str]:
        headings = ("Shape x trajectories", "Contender", *(c[0] for c in columns), "Notes")
        cells = [
            (table.case_name(e), e["contender"], *table.values(e, columns), table.remark(e))
            for e in found
        ]
        return _table(headings, cells) if found else []

    return [
        "",
        f"Random weights, K = {SAMPLES}, S = {DDIM_STEPS} (1 for a compact model) and fixed steps "
        "of F, from a host array to a host array. `ours is` says how many times faster "
        "our engine is than that row.",
        *entries(report["rows"], [c for c in table.COLUMNS if c[1] not in left_out]),
        *entries(report["studies"], table.STUDY_COLUMNS),
    ]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.replace("|", r"\|").split()) for c in cells) + " |"

    return ["", line(headings), "|" + "---|" * len(headings), *map(line, rows)]
