"""Describe a data file, a checkpoint or an engine, or say which engines this machine can run."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime import Calibration, EngineError, InputError, Spec, bundled, cli, readers
from runtime.backends.survey import survey
from runtime.engine import model_files
from runtime.engine.meaning import Landmarks
from runtime.engine.model_files import open_engine_file
from runtime.engine.trust import Withheld
from runtime.readers import formats
from runtime.readers.layout.roles import SPACE
from runtime.readers.meaning import place
from runtime.readers.meaning.coordinates import Interval
from runtime.writers import Unfinished

Lines = Iterator[tuple[str, str]]


def describe_engine(name: str) -> dict[str, Any]:
    """From the file alone, so it needs neither a GPU nor the engine's back end."""
    file = open_engine_file(name)
    stored = json.loads(file.metadata)
    spec = dataclasses.asdict(Spec.of(file))
    del spec["probe"]
    built = stored.get("tensorrt", {})
    targets = list(stored.get("program", {}).get("targets", ())) or [built.get("arch")]
    return {
        "path": str(bundled.resolve(name)),
        "kind": file.kind,
        "bytes": len(file.data),
        **spec,
        "targets": [target for target in targets if target],
        "max_rows": stored.get("max_rows"),
        "tensorrt": built or None,
    }


def describe_checkpoint(path: Path, header: dict[str, Any]) -> dict[str, Any]:
    """With the keys of an engine."""
    try:
        spec = dataclasses.asdict(Spec.from_dict(header["spec"]))
        spec["causal"] = header["config"].get("mask") == "causal"
    except (KeyError, TypeError, ValueError) as error:
        raise EngineError(f"{path} is a damaged checkpoint, or one of a later release") from error
    del spec["probe"]
    return {"path": str(path), "kind": "checkpoint", "bytes": path.stat().st_size, **spec}


def describe_file(name: str, args: argparse.Namespace) -> dict[str, Any]:
    path = bundled.resolve(name)
    output = path.with_suffix("") if path.suffix == ".unfinished" else path
    if Unfinished(output).folder.exists():  # a folder from `rollout`, or a file from `train`
        text = (
            f"{output} is unfinished: its run is under way, or was stopped. To go on with a "
            "stopped run, repeat its command with --resume"
        )
        if path != output or not path.exists():
            raise InputError(text)
        print(f"{text}. This describes the earlier file of that name.", file=sys.stderr)
    if not path.exists():
        raise InputError(model_files.describe_missing(name))
    if model_files.is_data(path):
        spec = Spec.of(open_engine_file(args.engine)) if args.engine else None
        data = readers.read(path, spec, args.axes, args.fields, ignore_coordinates=True)
        return {"data": {"path": name, **data.describe()}}
    if path.suffix.lower() == ".safetensors" and (header := model_files.checkpoint_header(path)):
        return {"checkpoint": describe_checkpoint(path, header)}
    try:
        return {"engine": describe_engine(name)}
    except EngineError as error:
        if path.suffix.lower() in model_files.SUFFIXES:
            raise
        raise InputError(
            f"{name} is neither an engine nor a {formats.FORMAT_NAMES} file"
        ) from error


def sampling_lines(found: dict[str, Any]) -> Lines:
    if months := found.get("months"):
        yield "time step", str(Interval(0, months=months))
    elif found["time_step"]:
        yield "time step", f"{found['time_step']:.6g} {found['time_units']}".strip()
    if found["spacing"]:
        yield "spacing", "{:.6g} along x, {:.6g} along y".format(*found["spacing"])
    for marks in found.get("place", ()):
        if marks[0] not in SPACE:  # a box may sit anywhere
            yield "place", f"{marks[0]} {place.describe_extent(Landmarks(*marks))}"


def channel_title(found: dict[str, Any], name: str, index: int) -> str:
    units, level = ((found.get(key) or [""] * (index + 1))[index] for key in ("units", "levels"))
    return name + f" [{units}]" * bool(units) + f" at {level}" * bool(level)


def engine_lines(found: dict[str, Any]) -> Lines:
    yield "engine", f"{found['path']} (dit.{found['kind']}, {found['bytes'] / 1e6:.1f} MB)"
    yield from model_lines(found)
    if found["targets"]:
        yield "built for", ", ".join(found["targets"])
    if built := found["tensorrt"]:
        yield "built by", f"{built.get('library')} {built.get('version')}"


def checkpoint_lines(found: dict[str, Any]) -> Lines:
    yield "checkpoint", f"{found['path']} ({found['bytes'] / 1e6:.1f} MB)"
    yield from model_lines(found)
    yield "to forecast", "make an engine of it with diffusion-rollout export"


def model_lines(found: dict[str, Any]) -> Lines:
    if found["system"]:
        yield "system", found["system"]
    yield "grid", "{}×{}".format(*found["grid"])
    meaning = found["meaning"] or {}
    for i, name in enumerate(found["channels"]):
        name = channel_title(meaning, name, i)
        text = f"{name}: mean {found['mean'][i]:.4g}, standard deviation {found['std'][i]:.4g}"
        if found["minimum"] and found["maximum"]:
            text += (
                f", trained on values from {found['minimum'][i]:.4g} to {found['maximum'][i]:.4g}"
            )
        text += (
            ", constant"
            if i in found["constant"]
            else ", never negative" * (i in found["nonnegative"])
        )
        yield "channel", text
    yield from sampling_lines(found | meaning)
    mask = ", with the causal mask" * found["causal"]
    yield "window", f"predicts {found['future']} frames from the last {found['context']}{mask}"
    only = ", which cannot be changed" if found["ddim_steps_fixed"] else " by default"
    yield "DDIM steps", f"{found['ddim_steps']}{only}"
    if found["change_scale"]:
        yield "predicts", "the change from the last known frame"
    if found["central"]:
        yield "forecast", "central, with no noise; an ensemble's other members are samples"
    for entry in found["calibrations"]:
        text = f"{Calibration(**entry).rule} at {entry['ddim_steps']} DDIM steps"
        yield "calibration", f"{text}, tolerance {entry['tolerance']:.3g} (relative L2 error)"
        if Calibration(**entry).is_outdated:
            yield "trust", f"no frame is trusted: {Withheld.OLD_CALIBRATION.text}"
        elif not entry["hindcast_limits"]:
            yield "trust", f"no frame is trusted: {Withheld.UNCALIBRATED.text}"
        if entry["spread_frames"]:
            yield "ensembles", "their spread is calibrated as an error bar"
    if not found["calibrations"]:
        yield (
            "calibration",
            "none, so steps are fixed and no frame is trusted; run diffusion-rollout calibrate",
        )


def data_lines(found: dict[str, Any]) -> Lines:
    layout = f", {found['layout']} layout" if found["layout"] else ""
    files = f", {found['files']} files" if found["files"] > 1 else ""
    yield "data", f"{found['path']} ({found['format']}{layout}{files})"
    for array in found["arrays"]:
        axes = ", ".join(role or "-" for role in array["axes"])
        yield "array", f"{array['name']} {array['dtype']} {array['shape']} = ({axes})".strip()
    yield "read as", f"{found['shape']} = (trajectory, time, channel, x, y)"
    names = [channel_title(found, name, i) for i, name in enumerate(found["channels"] or ())]
    yield "channels", ", ".join(names) or "not named"
    if found["dimensions"] != ("time", "x", "y"):
        yield "dimensions", "time is {}, x is {}, y is {}".format(*found["dimensions"])
    yield from sampling_lines(found)
    if found["calendar"]:
        yield "calendar", found["calendar"]
    if found["periodic"]:
        axes = " and ".join(a for a, wraps in zip("xy", found["periodic"], strict=True) if wraps)
        yield "periodic", axes or "no"
    yield from (("not read", f"{name}: {why}") for name, why in found["left_out"].items())
    yield from (("note", text) for text in found["notes"])
    yield from (("problem", text) for text in found["problems"])


def show(report: dict[str, Any]) -> str:
    blocks = [
        "\n".join(f"{label:13}{text}" for label, text in lines(report[key]))
        for key, lines in (
            ("engine", engine_lines),
            ("checkpoint", checkpoint_lines),
            ("data", data_lines),
        )
        if key in report
    ]
    if "data" in report or "checkpoint" in report:  # which no back end runs
        return blocks[0]
    rows = [{"name": "back end", "engine": "runs", "works": "works", "detail": ""}]
    rows += [row | {"works": "yes" if row["works"] else "no"} for row in report["backends"]]
    table = ("{name:19}{engine:13}{works:7}{detail}".format(**row).rstrip() for row in rows)
    return "\n\n".join(
        [*blocks, "\n".join(table), f"bundled models: {', '.join(report['bundled'])}"]
    )


def main() -> None:
    parser = cli.parser("runtime.info", __doc__)
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        metavar="FILE",
        help=f"an engine, a checkpoint, a bundled model's name, or {readers.HELP}",
    )
    add("--engine", metavar="FILE", help="show the data as it would be read for this engine")
    add("--json", action="store_true", help="print one JSON object")
    readers.add_arguments(parser)
    args = parser.parse_args()

    name = args.file or args.engine
    report = describe_file(name, args) if name else {}
    report |= {"backends": list(map(dataclasses.asdict, survey())), "bundled": bundled.names()}
    print(json.dumps(report) if args.json else show(report))


if __name__ == "__main__":
    cli.run(main)
