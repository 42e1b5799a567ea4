"""The engine and sampling flags that `rollout` and `evaluate` share."""

import argparse
from typing import Any

from runtime import Engine, InputError, Spec, _core, backends, bundled, cli
from runtime.engine.arguments import whole_number
from runtime.engine.controller import MAX_BATCH
from runtime.engine.model_files import open_engine_file
from runtime.runs import launch
from runtime.runs.ensembles import MAX_MEMBERS
from runtime.runs.ranks import ALONE, Ranks

# Those that hold for every engine, so that nobody waits for one to compile to hear of them.
LIMITS = {
    "frames": _core.MAX_FRAMES,
    "ensemble": MAX_MEMBERS,
    "batch": MAX_BATCH,
    "samples": 256,
    "ddim_steps": 1000,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("engine").add_argument
    add(
        "--engine",
        default=bundled.DEFAULT,
        metavar="FILE",
        help=f"a file from `diffusion-rollout export`, or a bundled model: "
        f"{', '.join(bundled.names())}; default: {bundled.DEFAULT}",
    )
    add(
        "--device",
        help="cpu, or cuda:N for GPU number N; default: cpu for a .onnx engine, else a GPU",
    )
    add(
        "--backend",
        choices=backends.ONNX_BACKENDS,
        help="the library that runs a .onnx engine; default: onnxruntime, or on a CPU openvino "
        "if it is installed and the model is not a compact one",
    )
    add(
        "--threads",
        type=cli.positive,
        metavar="N",
        help="CPU threads; default: every core that this process may use",
    )
    add(
        "--batch",
        type=cli.positive,
        metavar="B",
        help="trajectories to forecast at once; default: chosen for the device",
    )

    group = parser.add_argument_group(
        "sampling",
        "The model predicts a window of several frames, K times over. The spread of these samples "
        "is the uncertainty. The frames whose uncertainty is under τ are accepted, and the next "
        "window starts from there. The number of frames accepted is the step.",
    )
    rule, add = group.add_mutually_exclusive_group(), group.add_argument
    rule.add_argument(
        "--tau",
        type=float,
        metavar="T",
        help="the threshold τ: a larger one accepts more frames at once; default: as calibrated",
    )
    rule.add_argument(
        "--step",
        type=cli.positive,
        metavar="s",
        help="accept s frames of every window, whatever their uncertainty",
    )
    add(
        "--samples",
        type=int,
        default=_core.DEFAULT_SAMPLES,
        metavar="K",
        help="samples of each window; default: %(default)s",
    )
    add(
        "--ddim-steps",
        type=cli.positive,
        metavar="S",
        help="denoising steps for each sample; default: the engine's",
    )
    add(
        "--short-windows",
        action=argparse.BooleanOptionalAction,
        help="save time by predicting fewer frames after a small step, which only a model trained "
        "with the causal mask can do; default: as calibrated",
    )
    add(
        "--seed",
        type=cli.natural,
        default=0,
        metavar="N",
        help="the seed of the sampling noise; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    launch.add_arguments(parser)


def open_engine(args: argparse.Namespace, ranks: Ranks = ALONE) -> Engine:
    """Under a launcher, a GPU that is not given by its number is the rank's own."""
    for name, most in LIMITS.items():
        if (getattr(args, name, None) or 0) > most:
            whole_number(f"--{name.replace('_', '-')}", getattr(args, name), high=most)
    device = args.device
    if ranks.local_rank is not None and device in (None, "cuda"):
        file = open_engine_file(args.engine)
        device = launch.gpu_of(ranks.local_rank) if device or file.kind != "onnx" else None
    return Engine(args.engine, device, backend=args.backend, threads=args.threads)


def sampling(args: argparse.Namespace, spec: Spec) -> dict[str, Any]:
    """The keywords for `Engine.rollout`. Its own refusals would not name the flags."""
    whole_number("--samples", args.samples, 2)
    if args.step and args.step > spec.future:
        raise InputError(
            f"--step must be at most {spec.future}, the frames in one of this engine's windows. "
            f"To forecast {args.step} frames in all, pass --frames {args.step}"
        )
    if spec.ddim_steps_fixed and args.ddim_steps not in (None, spec.ddim_steps):
        raise InputError(
            f"this engine was made for --ddim-steps {spec.ddim_steps}, and cannot take "
            f"{args.ddim_steps}; leave out --ddim-steps"
        )
    return {
        name: getattr(args, name)
        for name in ("tau", "step", "samples", "ddim_steps", "short_windows", "seed", "batch")
    }


def describe(engine: Engine) -> dict[str, Any]:
    return {"engine": str(engine.path), "backend": engine.backend, "device": engine.device}
