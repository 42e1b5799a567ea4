"""The trained models that ship with the package, each an ONNX engine and a starting state."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runtime.engine.meaning import Meaning
from runtime.engine.spec import Spec

FOLDER = Path(__file__).parent / "models"
DEFAULT = "cahn-hilliard"


class ReleasedModel(NamedTuple):
    """A model of a release whose unfinished runs hold no copy of their engine."""

    name: str
    successor: str  # the bundled model with the same grid, fields and time step
    input_spec: Mapping[str, Any]  # the fields of its `Spec` that decided how an input was read
    start: str | None = None  # where its start is kept, if the successor has another


def _of_0_3(name: str) -> ReleasedModel:
    spec = {"context": 4, "time_step": None, "time_units": "", "spacing": (), "meaning": None}
    return ReleasedModel(name, name.removesuffix("-0.2"), spec)


def _of_0_4(name: str, time_step: float, spacing: float) -> ReleasedModel:
    spec = {"context": 4, "time_step": time_step, "time_units": "", "spacing": (spacing, spacing)}
    return ReleasedModel(name, name, spec | {"meaning": Meaning()})


# By the beginning of each file's SHA-256. Later releases need no entries, since their unfinished
# runs hold their engines.
RELEASED = {
    "04060092d195377c693889be449887bf": _of_0_3("anisotropic-diffusion"),
    "d427ff96c1718024d9b9d5cddad91b00": _of_0_3("cahn-hilliard"),
    "b249167fdfd7b2442c8e3d105a52c8d0": _of_0_3("cahn-hilliard-paper"),
    "596ab70696f002ff3751341bdf5dbf77": _of_0_3("gray-scott"),
    "8513f0ac0674374081aa3cdd26d4cb5a": _of_0_3("gray-scott-0.2"),
    "e83d394edbdfa762f82da9077565a4d1": _of_0_3("turbulent-layer"),
    "b077834bb51b3643e41b93ca0e63bd79": _of_0_3("turbulent-layer-0.2"),
    "aebd1e9d076fe6bade6404f89055b195": _of_0_4("anisotropic-diffusion", 0.1, 1 / 64),
    "c4febc4ad435788777c7f2c84bdfc259": _of_0_4("cahn-hilliard", 1.0, 0.5),
    "74c25ab8cf70cfdd3b143c0698afd938": _of_0_4("cahn-hilliard-paper", 1.0, 0.5),
    "864cdae97d1b0016af6792adb75be4f1": _of_0_4("gray-scott", 100.0, 1 / 32),
    "1ed45ef79c0fea9328db230bacd04aaa": _of_0_4("turbulent-layer", 0.2, 1 / 32),
}


# The mean and deviation of the paper's Cahn-Hilliard model. Up to release 0.3 its spec named no
# system, and so neither do the engines that were exported from it then.
FIRST_MODEL_SCALE = (0.49927962033000217, 0.4169605539944412)


def system_of(spec: Spec) -> str:
    """The bundled system that a model has learnt, or "" for a model of the user's own data."""
    scale = (*spec.mean, *spec.std)
    is_first_model = spec.channels == ("concentration",) and all(
        math.isclose(ours, its, rel_tol=1e-7)
        for ours, its in zip(scale, FIRST_MODEL_SCALE, strict=True)
    )
    return spec.system or ("cahn-hilliard" if is_first_model else "")


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.onnx"))


def resolve(name_or_path: str | Path) -> Path:
    """The engine of a bundled model's name, or else the path as it is."""
    return FOLDER / f"{name_or_path}.onnx" if str(name_or_path) in names() else Path(name_or_path)


def name_of(path: Path) -> str | None:
    """The name of a bundled engine or start, and None for any other file."""
    return path.stem if path.resolve().parent == FOLDER.resolve() else None


def released(sha256: object) -> ReleasedModel | None:
    return RELEASED.get(str(sha256)[:32])


def start(name: str) -> Path:
    return FOLDER / f"{name}.npy"
