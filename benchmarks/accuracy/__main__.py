"""Rebuild the paper's tables on unseen trajectories, and weigh error against time."""

import argparse
import json
import sys
from pathlib import Path

from runtime import Engine, InputError, backends, bundled, cli, files, readers
from runtime.scores.scoring import Task

with cli.needs_extra("benchmark"):
    from benchmarks.accuracy import markdown, plot, rivals
    from benchmarks.accuracy.methods import EngineModel, FnoModel
    from benchmarks.accuracy.results_file import ResultsFile
    from benchmarks.accuracy.runner import Data, Runner
    from benchmarks.accuracy.study import TABLES, Study
    from benchmarks.common import machine
    from benchmarks.harness.contenders import CONTENDERS
    from benchmarks.harness.job import DDIM_STEPS, Json
    from benchmarks.rollout import command as rollout
    from benchmarks.rollout.plot import SUFFIXES
    from training.simulate import SIMULATORS, simulate

# The paper's. The other systems are given their context alone.
GIVEN = {"cahn-hilliard": 7, "turbulent-layer": 7}
LENGTH = 101
VALIDATION_TRAJECTORIES = 24
ONE_ENGINE_ONLY = ("input", "validation", "baseline", "baseline_model", "fno", "regression")


def parse() -> argparse.Namespace:
    parser = cli.parser("benchmarks.accuracy", __doc__)
    default = "default: %(default)s"
    add = parser.add_argument_group("models").add_argument
    add(
        "--engine",
        nargs="+",
        metavar="FILE",
        help="the engines to score; default: each system's bundled model",
    )
    add(
        "--baseline",
        metavar="FILE",
        help="an engine trained by the paper's recipe; default: the bundled NAME-paper, if any",
    )
    add(
        "--baseline-model",
        metavar="FILE",
        help="the baseline's checkpoint; not needed if the baseline is an .onnx engine",
    )
    add(
        "--fno",
        type=Path,
        metavar="FILE",
        help="a Fourier neural operator to compare with, from diffusion-rollout benchmark fno",
    )
    add("--regression", metavar="FILE", help="an engine trained with --loss regression")
    add(
        "--rivals",
        nargs="*",
        choices=rivals.NAMES,
        help="ways to time the baseline in PyTorch; default: all that the device runs",
    )
    add("--device", help="cpu or cuda:N; default: the engine's")
    add("--backend", choices=backends.ONNX_BACKENDS, help="the library that runs .onnx engines")
    add(
        "--threads",
        type=cli.positive,
        metavar="N",
        help="CPU threads; default: every core that this process may use",
    )

    add = parser.add_argument_group("data").add_argument
    add("--input", type=Path, metavar="FILE", help="test data; default: simulated")
    add(
        "--validation",
        type=Path,
        metavar="FILE",
        help="data on which the rivals' settings are chosen; default: simulated",
    )
    add(
        "--trajectories",
        type=cli.positive,
        default=40,
        metavar="N",
        help=f"the most test trajectories to use; {default}",
    )
    add(
        "--given",
        type=cli.positive,
        metavar="N",
        help="true frames given before the forecast; default: as in the paper, or else the model's "
        "context length",
    )
    add(
        "--frames",
        type=cli.positive,
        metavar="N",
        help="frames to forecast; default: all that follow the given ones",
    )
    add(
        "--test-seed",
        type=cli.natural,
        default=2,
        metavar="N",
        help=f"the seed of simulated test data; {default}",
    )
    add(
        "--validation-seed",
        type=cli.natural,
        default=1,
        metavar="N",
        help=f"the seed of simulated validation data; {default}",
    )
    add(
        "--seed",
        type=cli.natural,
        default=0,
        metavar="N",
        help=f"the seed of the sampling noise; {default}",
    )
    readers.add_arguments(parser)

    add = parser.add_argument_group("work and output").add_argument
    add(
        "--tables",
        nargs="+",
        choices=TABLES,
        default=list(TABLES),
        help="the tables to make, numbered as in the paper; default: all",
    )
    add(
        "--ddim-steps",
        nargs="+",
        type=cli.positive,
        default=[1, 2, 3, 5, 10, 20],
        metavar="S",
        help=f"the DDIM step counts that Table 4 compares; {default}",
    )
    add(
        "--only",
        choices=("scores", "timing"),
        help="do only this part, and take the other from --results",
    )
    add(
        "--seconds",
        type=rollout.seconds,
        default=2,
        help=f"seconds to spend timing each row; {default}",
    )
    add(
        "--results",
        type=Path,
        default=Path("accuracy-results.jsonl"),
        metavar="FILE",
        help=f"a file that keeps finished work for later runs; {default}",
    )
    add("--json", action="store_true", help="print one JSON object, and Markdown on standard error")
    add("--plot", type=Path, metavar="FILE", help="draw error against time; needs --tables speed")
    add("--overwrite", action="store_true", help="replace the plot's file")

    args = parser.parse_args()
    args.engine = args.engine or [name for name in bundled.names() if name in SIMULATORS]
    if len(args.engine) > 1 and (named := [n for n in ONE_ENGINE_ONLY if getattr(args, n)]):
        parser.error(f"--{named[0].replace('_', '-')} is for one system; name one --engine")
    if args.plot and "speed" not in args.tables:
        parser.error("--plot draws the table 'speed'; add it to --tables")
    if args.test_seed == args.validation_seed:
        parser.error("--test-seed and --validation-seed must differ")
    return args


def open_data(args: argparse.Namespace, model: EngineModel) -> tuple[Data, Data | None]:
    """The test data, and the validation data if there can be any."""
    spec = model.spec
    system = spec.system or model.engine.path.stem
    given = args.given or max(GIVEN.get(system, 0), spec.context)

    def source(path: Path | None, count: int, seed: int) -> Data | None:
        if path:
            data = readers.from_arguments(path, args, spec).view(slice(count))
            task = Task.of(data, given, args.frames)
            return Data(path.name, lambda: task)
        if system not in SIMULATORS:
            return None
        length = given + args.frames if args.frames else LENGTH
        return Data(
            f"simulated from seed {seed}",
            lambda: Task.of(simulate(system, count, seed, length, spec.grid), given),
        )

    test = source(args.input, args.trajectories, args.test_seed)
    if test is None:
        raise InputError(
            f"{model.engine.path} was not trained on a system that can be simulated here; pass "
            "test data with --input"
        )
    count = min(VALIDATION_TRAJECTORIES, args.trajectories)
    validation = source(args.validation, count, args.validation_seed)
    if validation is None and (args.fno or args.regression):
        raise InputError(
            "--fno and --regression need data apart from the test data to choose their step; pass "
            "--validation"
        )
    if args.validation and validation and set(validation.fingerprints) & set(test.fingerprints):
        raise InputError(f"{args.validation} holds test trajectories; validate on others")
    return test, validation


def open_study(args: argparse.Namespace, name: str, store: ResultsFile) -> Study:
    def open_model(path: str, beside: EngineModel | None = None) -> EngineModel:
        device = beside.engine.device if beside else args.device
        engine = Engine(path, device, backend=args.backend, threads=args.threads)
        if beside and engine.spec.frame_shape != beside.spec.frame_shape:
            raise InputError(
                f"{path} has a different grid or channel count from {beside.engine.path}"
            )
        return EngineModel(engine, args.seed)

    model = open_model(name)
    device = rivals.kind_of(model.engine.device)
    runner = Runner(store, args.only, args.seconds, machine.describe(device, model.engine.threads))
    study = Study(
        runner, model, *open_data(args, model), args.ddim_steps, shift_seed=args.test_seed
    )
    study.fno = FnoModel(args.fno, model) if args.fno else None
    study.regression = open_model(args.regression, model) if args.regression else None
    paper = args.baseline or (f"{name}-paper" if f"{name}-paper" in bundled.names() else None)
    if paper is None or "speed" not in args.tables:
        return study

    study.baseline = open_model(paper, model)
    spec = study.baseline.spec
    if spec.causal or (spec.ddim_steps_fixed and spec.ddim_steps != DDIM_STEPS):
        raise InputError(
            f"{paper} does not follow the paper's recipe, which needs the full mask and "
            f"{DDIM_STEPS} DDIM steps"
        )
    study.rivals_model = rollout.users_model(paper, args.baseline_model)
    able = [rival for rival in rivals.NAMES if device in CONTENDERS[rival].devices]
    study.rival_names = able if args.rivals is None else args.rivals
    if unable := [rival for rival in study.rival_names if rival not in able]:
        raise InputError(f"{unable[0]} does not run on {device}")
    if study.rival_names and study.rivals_model.checkpoint is None:
        raise InputError(
            f"PyTorch needs the checkpoint of {paper}; pass --baseline-model, or an empty --rivals"
        )
    return study


def describe(study: Study, tables: list[str]) -> Json:
    model, task = study.model, study.test.task
    models = {"ours": model.describe() | {"settings": model.settings()}}
    if study.baseline:
        settings = study.baseline.settings(ddim_steps=DDIM_STEPS)
        models["baseline"] = study.baseline.describe() | {"settings": settings}
    others = {"FNO": study.fno, "regression": study.regression}
    return {
        "name": model.spec.system or model.engine.path.stem,
        "source": study.test.source,
        "trajectories": len(task.rows),
        "given": task.given,
        "frames": task.frames,
        "models": models | {role: other.describe() for role, other in others.items() if other},
        "tables": {name: study.table(name) for name in TABLES if name in tables},
    }


def main() -> None:
    args = parse()
    if args.plot:
        files.check_output(args.plot, SUFFIXES, args.overwrite, [args.results])
    store = ResultsFile(args.results)
    studies = [open_study(args, name, store) for name in args.engine]
    engine = studies[0].model.engine
    report = {
        "machine": machine.describe(rivals.kind_of(engine.device), engine.threads),
        "systems": [describe(study, args.tables) for study in studies],
    }
    print(markdown.render(report), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report))
    if args.plot:
        plot.write(report, args.plot)


if __name__ == "__main__":
    cli.run(main)
