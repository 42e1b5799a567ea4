"""Time whole rollouts of our engines and their rivals, side by side."""

import argparse
import dataclasses
import json
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from runtime import Spec, _core, backends, bundled, cli, files
from runtime.errors import DeviceError, EngineError, InputError

with cli.needs_extra("benchmark"):
    import torch

    from benchmarks.common import machine
    from benchmarks.common.shapes import REFERENCE_SHAPES, SHAPES
    from benchmarks.harness.comparison import Comparison, Settings
    from benchmarks.harness.contenders import CONTENDERS, Contender, is_installed
    from benchmarks.harness.job import DDIM_STEPS, SAMPLES, Json
    from benchmarks.harness.timed_model import TimedModel
    from benchmarks.rollout import plot, table, targets
    from export import models, onnx_engine
    from export.random_models import random_checkpoint

# What a run covers where no flag says, by device and by whether it is quick.
EVERY_SHAPE = [*REFERENCE_SHAPES, "48x96x3"]
DEFAULTS: dict[tuple[str, bool], Json] = {
    ("cuda", False): {"shapes": EVERY_SHAPE, "trajectories": [1, 8, 120], "seconds": 4},
    ("cuda", True): {"shapes": REFERENCE_SHAPES, "trajectories": [1, 120], "seconds": 1},
    ("cpu", False): {"shapes": EVERY_SHAPE, "trajectories": [1, 8, 120], "seconds": 5},
    ("cpu", True): {"shapes": REFERENCE_SHAPES[:1], "trajectories": [1], "seconds": 3},
}
# Each of these builds for minutes.
NOT_QUICK = ("dit.plan", "tensorrt")


def seconds(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most a million, not {text}")
    return float(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = cli.parser("benchmarks.rollout", __doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer cases and shorter timings, in five minutes")
    add("--device", choices=("cpu", "cuda"), help="default: the first visible GPU, if there is one")
    add(
        "--shapes",
        nargs="+",
        choices=SHAPES,
        metavar="NAME",
        help="sizes of random model to time, among %(choices)s",
    )
    add(
        "--trajectories",
        nargs="+",
        type=cli.positive,
        metavar="N",
        help="batch sizes to time; default: 1 8 120",
    )
    add(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        metavar="NAME",
        help="engines and rivals to time, among %(choices)s",
    )
    add("--engine", metavar="FILE", help="time this engine, in place of --shapes")
    add(
        "--model",
        help="a checkpoint or bundled model to export and time. With --engine, the model that the "
        "rivals run",
    )
    add(
        "--external",
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="a program that prints milliseconds per window, one measurement to a line. "
        "{engine}, {device}, {threads}, {trajectories}, {frames} and {seconds} are filled in",
    )
    add(
        "--threads",
        type=cli.positive,
        metavar="N",
        help="CPU threads; default: every core that this process may use",
    )
    add("--seconds", type=seconds, help="seconds to spend timing each contender on each case")
    add(
        "--timeout",
        type=seconds,
        default=1800,
        help="the most seconds that one build, start-up or timing may take",
    )
    add(
        "--parallel",
        action="store_true",
        help="compile the contenders in parallel, as --quick does on a GPU",
    )
    add(
        "--no-studies",
        action="store_true",
        help="do not measure adaptive steps, or the time spent outside the network",
    )
    add(
        "--json", action="store_true", help="print one JSON object, and the table on standard error"
    )
    add("--plot", type=Path, metavar="FILE", help=f"draw the results: {', '.join(plot.SUFFIXES)}")
    add("--overwrite", action="store_true", help="replace the plot's file")
    args = parser.parse_args(arguments)
    if args.shapes and (args.engine or args.model):
        parser.error("--shapes cannot be used with --engine or --model, which fix the shape")
    return args


def users_model(engine: str | None, model: str | None) -> TimedModel:
    checkpoint = models.load(model) if model else None
    if checkpoint and not engine:
        return TimedModel(Path(str(model)).name, checkpoint.spec, checkpoint)
    path = bundled.resolve(str(engine)).resolve()
    file = _core.EngineFile(os.fsencode(path))
    spec = Spec.of(file)
    if checkpoint is None and file.kind == "onnx":
        try:
            checkpoint = onnx_engine.read_checkpoint(path)
        except EngineError:
            checkpoint = None
    fields = ("frame_shape", "context", "future", "mean", "std", "change_scale")
    if checkpoint and any(getattr(checkpoint.spec, f) != getattr(spec, f) for f in fields):
        raise InputError(f"{engine} was not exported from {model}: their shapes or units differ")
    return TimedModel(path.name, spec, checkpoint, (f"dit.{file.kind}", path))


def check_ddim_steps(model: TimedModel) -> None:
    if model.spec.ddim_steps_fixed:
        raise InputError(
            f"{model.name} runs only with {model.spec.ddim_steps} DDIM steps, but this benchmark "
            f"uses {DDIM_STEPS}; time it with diffusion-rollout benchmark accuracy --tables speed"
        )


def choose_device(asked: str | None, model: TimedModel | None) -> str:
    has_gpu = _core.has_gpu() and torch.cuda.is_available()
    kind = model.engine[0] if model and model.engine else None
    if kind == "dit.onnx":
        asked = asked or "cpu"
    elif kind:
        if asked == "cpu":
            raise DeviceError(f"{kind} runs on a GPU only; export dit.onnx for the CPU")
        asked = "cuda"
    if asked == "cuda" and not has_gpu:
        raise DeviceError("timing on a GPU needs an NVIDIA GPU and a CUDA build of PyTorch")
    return asked or ("cuda" if has_gpu else "cpu")


def choose_contenders(
    args: argparse.Namespace, device: str, model: TimedModel
) -> tuple[list[Contender], list[str]]:
    """Those that can run, and why the others do not."""

    def obstacle(contender: Contender) -> str | None:
        if device not in contender.devices:
            return f"it does not run on {device}"
        if contender.ours and model.engine and contender.file != model.engine[0]:
            return f"--engine is a {model.engine[0]}"
        if not contender.ours and model.checkpoint is None:
            return "the engine holds no checkpoint; give one with --model"
        if not is_installed(contender.needs):
            return f"{contender.needs} is not installed"
        if args.quick and contender.name in NOT_QUICK and not (args.contenders or args.engine):
            return "its build is too slow for --quick; name it in --contenders"
        return None

    chosen, skipped = [], []
    for name, contender in CONTENDERS.items():
        if args.contenders and name not in args.contenders:
            continue
        if (reason := obstacle(contender)) is None:
            chosen.append(contender)
        elif args.contenders:
            raise InputError(f"{name} cannot take part: {reason}")
        elif device in contender.devices:
            skipped.append(f"{name}: {reason}")
    engine = model.engine[0] if model.engine else "dit.onnx" if device == "cpu" else "dit.kernels"
    chosen += [external(text, device, engine) for text in args.external]
    if len({contender.name for contender in chosen}) < len(chosen):
        raise InputError("each --external needs a name of its own")
    if not chosen:
        raise InputError(f"no contender can run on {device}. {'. '.join(skipped)}")
    return chosen, skipped


def external(text: str, device: str, engine: str) -> Contender:
    name, _, line = text.partition("=")
    try:
        command = tuple(shlex.split(line))
    except ValueError:
        command = ()
    if not name or name in CONTENDERS or not command or not shutil.which(command[0]):
        raise InputError(
            f"--external takes NAME=COMMAND, a new name and a program that exists, not {text!r}"
        )
    return Contender(name, (device,), engine, command=command)


def measure(args: argparse.Namespace) -> Json:
    users = users_model(args.engine, args.model) if args.engine or args.model else None
    if users:
        check_ddim_steps(users)
    device = choose_device(args.device, users)
    chosen = {
        key: getattr(args, key) or value for key, value in DEFAULTS[device, args.quick].items()
    }
    timed_models = (
        [users] if users else [model_of_shape(name) for name in dict.fromkeys(chosen["shapes"])]
    )
    contenders, skipped = choose_contenders(args, device, timed_models[0])
    settings = Settings(
        device=device,
        threads=args.threads or backends.default_threads(),
        counts=sorted(set(chosen["trajectories"])),
        skip_slow=device == "cpu" and not args.trajectories,
        seconds=chosen["seconds"],
        timeout=args.timeout,
        parallel=args.parallel or (args.quick and device != "cpu"),
        studies=not args.no_studies,
    )
    report: Json = {
        "machine": machine.describe(device, settings.threads),
        "samples": SAMPLES,
        "ddim_steps": DDIM_STEPS,
        "settings": dataclasses.asdict(settings),
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        report |= Comparison(settings, contenders, Path(folder)).run(timed_models)
    return report | {"skipped": skipped + report["skipped"], "targets": targets.assess(report)}


def model_of_shape(name: str) -> TimedModel:
    checkpoint = random_checkpoint(**SHAPES[name])
    return TimedModel(name, checkpoint.spec, checkpoint)


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    if args.plot:
        files.check_output(args.plot, plot.SUFFIXES, args.overwrite)
        with cli.needs_extra("benchmark"):
            import matplotlib  # noqa: F401
    report = measure(args)
    print(table.render(report), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print(json.dumps(report))
    if args.plot:
        plot.write(report, args.plot)
    if all("failure" in row for row in report["rows"]):
        raise EngineError("every contender failed")
