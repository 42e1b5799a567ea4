"""The rows of each table, for one system."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.accuracy import compare, derivative, rivals, shifts
from benchmarks.accuracy.methods import PERSISTENCE, EngineModel, FnoModel, Method
from benchmarks.accuracy.runner import Data, Runner
from benchmarks.harness.job import DDIM_STEPS, Json
from benchmarks.harness.timed_model import TimedModel
from runtime.scores import summary
from runtime.scores.scoring import Scores

OURS, BASELINE = "Ours, as calibrated", "Paper's recipe, our engine"
LEAST_CORRELATION = 0.9
LEAST_TRAJECTORIES = 40  # with few, an interval is so wide that any model passes
SAMPLES = (2, 3, 4, 5)


@dataclass(frozen=True)
class Entry:
    name: str
    method: Method
    kind: str = "setting"  # or ours, baseline, rival or fno: for the plot and the verdict
    windows: Method | None = None  # for the uncertainty-error correlation


@dataclass
class Study:
    runner: Runner
    model: EngineModel
    test: Data
    validation: Data | None  # on which a rival's step or threshold is chosen
    ddim_steps: Sequence[int]
    fno: FnoModel | None = None
    regression: EngineModel | None = None
    baseline: EngineModel | None = None
    rivals_model: TimedModel | None = None  # the baseline's model, for `rival_names`
    rival_names: Sequence[str] = ()
    shift_seed: int = 2  # of the noise and the simulations in the table of shifted inputs

    def table(self, name: str) -> Json:
        """Its "rows", and any "note" on what is missing."""
        return TABLES[name](self)

    @property
    def ours(self) -> Entry:
        return Entry(OURS, self.model.rollouts(), "ours")

    def calibrated(self) -> list[Entry]:
        """Ours, after the adaptive step if calibration put a fixed one in its place."""
        tau = self.model.tau
        if tau is None or self.model.settings()["tau"] is not None:
            return [self.ours]
        return [Entry(f"Adaptive steps, τ = {tau:.3g}", self.model.rollouts(tau=tau)), self.ours]

    def fixed_steps(self) -> list[Entry]:
        steps = range(1, self.model.spec.future + 1)
        return [Entry(f"Fixed steps, s = {s}", self.model.rollouts(step=s)) for s in steps]

    def scores(self, entry: Entry) -> Scores | None:
        found = self.runner.scores(entry.method, self.test, entry.name)
        if found and entry.windows:
            return found | (self.runner.scores(entry.windows, self.test, entry.name) or {})
        return found

    def seconds(self, entry: Entry) -> float | None:
        """For a trajectory: the measured rate, at the work that the scored rollouts took."""
        rate = self.runner.seconds_for_work(entry.method, self.test, entry.name)
        scores = self.scores(entry)
        return rate * float(scores["work"].mean()) if rate and scores else None

    def rows(self, entries: Sequence[Entry], reference: Entry, timed: bool = False) -> list[Json]:
        against, rows = self.scores(reference), []
        for entry in entries:
            row: Json = {"name": entry.name, "kind": entry.kind}
            if scores := self.scores(entry):
                same = entry.method.key == reference.method.key
                row |= compare.figures(scores, None if same else against)
            if timed and (seconds := self.seconds(entry)):
                row |= {"seconds": seconds, "frames_per_s": self.test.task.frames / seconds}
            rows.append(row)
        return rows

    def tuned(self, entries: Sequence[Entry]) -> list[Entry]:
        """The one that does best on the validation data; none if that is not known."""
        if self.validation is None:
            return []
        ranks = []
        for entry in entries:
            scores = self.runner.scores(entry.method, self.validation, f"validating {entry.name}")
            if scores is None:
                return []
            ranks.append(summary.sort_key(scores))
        return [entries[ranks.index(min(ranks))]]

    def best_step(self, title: str, model: EngineModel | FnoModel | None, kind: str) -> list[Entry]:
        if model is None:
            return []
        future = model.model.shape.future if isinstance(model, FnoModel) else model.spec.future
        steps = range(future, 0, -1)
        return self.tuned([Entry(f"{title}, s = {s}", model.rollouts(step=s), kind) for s in steps])

    def comparison(self) -> Json:
        entries = [Entry("Persistence", PERSISTENCE), *self.best_step("FNO", self.fno, "fno")]
        return {"rows": self.rows([*entries, *self.fixed_steps(), *self.calibrated()], self.ours)}

    def ablations(self) -> Json:
        if self.validation is None:
            return {
                "rows": [],
                "note": "This table needs --validation, to choose its thresholds on.",
            }
        model, title = self.model, "Derivative threshold"
        limits = derivative.thresholds(self.validation.task, model.spec)
        candidates = [
            Entry(f"{title}, ∞", model.rollouts(step=model.spec.future)),
            *(Entry(f"{title}, {limit:.3g}", model.derivative(limit)) for limit in limits),
            Entry(f"{title}, 0", model.rollouts(step=1)),
        ]
        entries = self.best_step("Regression loss", self.regression, "setting")
        entries += [*self.tuned(candidates), *self.calibrated()]
        return {"rows": self.rows(entries, self.ours)}

    def samples(self) -> Json:
        """K acts through τ alone: at a fixed step every K accepts the same first sample."""
        model = self.model
        entries = [Entry(f"K = {k}", model.rollouts(samples=k, tau=model.tau)) for k in SAMPLES]
        return {"rows": self.rows(entries, self.ours)}

    def steps_of_ddim(self) -> Json:
        model = self.model
        if model.spec.ddim_steps_fixed:
            return {
                "rows": [],
                "note": f"This engine runs only with {model.spec.ddim_steps} DDIM steps.",
            }
        # τ belongs to one S, so all take the fixed step that is nearest to the default's mean.
        default = self.scores(self.ours)
        step = round((default and summary.mean_step(default).value) or model.spec.future)
        entries = [
            Entry(
                f"S = {count}, s = {step}",
                model.rollouts(ddim_steps=count, step=step),
                windows=model.single_windows(ddim_steps=count),
            )
            for count in self.ddim_steps
        ]
        return {"rows": self.rows([*entries, self.ours], self.ours)}

    def runtime(self) -> Json:
        rows, count = [], len(self.test.task.rows)
        rules = [{"step": step} for step in range(1, self.model.spec.future + 1)]
        for entry, rule in zip([*self.fixed_steps(), self.ours], [*rules, {}], strict=True):
            total = self.seconds(entry)
            empty_engine = self.model.without_network(**rule)
            rate = self.runner.seconds_for_work(
                empty_engine, self.test, f"{entry.name}, no network"
            )
            row: Json = {"name": entry.name, "kind": entry.kind}
            if total and rate and (scores := self.scores(entry)):
                rest = rate * float(scores["work"].sum())
                row |= {"network_s": count * total - rest, "rest_s": rest, "total_s": count * total}
            rows.append(row)
        return {"rows": rows}

    def both_rules(self) -> list[Entry]:
        """Eq. 5 and short windows, if this engine has the choice."""
        model = self.model
        if not model.spec.causal or model.tau is None:
            return []
        names = {False: "Whole windows (Eq. 5)", True: "Short windows"}
        return [
            Entry(n, model.rollouts(tau=model.tau, short_windows=on)) for on, n in names.items()
        ]

    def short_windows(self) -> Json:
        if not (entries := self.both_rules()):
            return {"rows": [], "note": "Short windows need a causal engine with a calibrated τ."}
        exact, short = map(self.scores, entries)
        found = compare.departures(exact, short, self.model.spec.future) if exact and short else {}
        return {"rows": self.rows(entries, entries[0], timed=True), "departures": found}

    def shifted_inputs(self) -> Json:
        if withheld := self.model.engine.withheld():
            return {"rows": [], "note": f"No frame is trusted: {withheld.text}."}
        rows = []
        for name, method in shifts.methods(self.model, self.shift_seed).items():
            scores = self.runner.scores(method, self.test, name)
            rows.append(
                {"name": name, "kind": "shift"} | (shifts.figures(scores) if scores else {})
            )
        return {"rows": rows}

    def speed(self) -> Json:
        ours = Entry(OURS, self.ours.method, "ours", self.model.single_windows())
        other_rule = [entry for entry in self.both_rules() if entry.method.key != ours.method.key]
        others = [*other_rule, *self.fixed_steps(), *self.best_step("FNO", self.fno, "fno")]
        if self.baseline is None:
            rows = self.rows([ours, *others], ours, timed=True)
            return {
                "rows": rows,
                "note": "There is no --baseline, so differences are from our calibrated default.",
            }
        paper = self.baseline.rollouts(ddim_steps=DDIM_STEPS)
        windows = self.baseline.single_windows(ddim_steps=DDIM_STEPS)
        baseline = Entry(BASELINE, paper, "baseline", windows)
        rows = self.rows([ours, *others, baseline], baseline, timed=True)
        rows += [self.rival_row(name, paper, rows[-1]) for name in self.rival_names]
        return {"rows": rows, "verdict": verdict(rows, len(self.test.task.rows))}

    def rival_row(self, name: str, paper: Method, baseline: Json) -> Json:
        """The same model and windows as the baseline's, so its scores stand for the rival's."""
        assert self.baseline is not None and self.rivals_model is not None
        clock = functools.partial(rivals.seconds_for_work, name, self.baseline, self.rivals_model)
        timed = Method(paper.key | {"rival": name}, paper.score, clock=lambda _, s: clock(s))
        title = f"Paper's recipe, PyTorch {name}"
        rate = self.runner.seconds_for_work(timed, self.test, title)
        row: Json = {"name": title, "kind": "rival"}
        row |= {key: baseline.get(key) for key in ("rel_l2", "rel_l2_standard_error")}
        if rate and (scores := self.scores(Entry(BASELINE, paper))):
            seconds = rate * float(scores["work"].mean())
            row |= {"seconds": seconds, "frames_per_s": self.test.task.frames / seconds}
        return row


def verdict(rows: Sequence[Json], trajectories: int) -> Json:
    """Whether ours holds the baseline's accuracy (None if unknown), and its speed-ups."""
    ours, baseline = (next(r for r in rows if r["kind"] == kind) for kind in ("ours", "baseline"))

    def no_worse(name: str) -> bool | None:
        low = ours.get(f"{name}_difference", {}).get("low")
        return None if low is None else low <= 0 and ours["diverged"] <= baseline["diverged"]

    correlation = ours.get(compare.CORRELATION)
    checks = {
        "enough_trajectories": trajectories >= LEAST_TRAJECTORIES,
        "error_no_worse": no_worse("rel_l2"),
        "spectrum_no_worse": no_worse("spectrum_distance"),
        "correlation_holds": None if correlation is None else correlation >= LEAST_CORRELATION,
    }
    speed_ups = {
        row["name"]: row["seconds"] / ours["seconds"]
        for row in rows
        if row["kind"] in ("baseline", "rival") and "seconds" in row and "seconds" in ours
    }
    return checks | {"equal_accuracy": all(checks.values()), "other_model_speed_up": speed_ups}


TABLES: dict[str, Callable[[Study], Json]] = {
    "1": Study.comparison,
    "2": Study.ablations,
    "3": Study.samples,
    "4": Study.steps_of_ddim,
    "5": Study.runtime,
    "short": Study.short_windows,
    "speed": Study.speed,
    "shifts": Study.shifted_inputs,
}
