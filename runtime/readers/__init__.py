"""One lazy reader for every command: users' files as (trajectory, time, channel, x, y).

`formats` opens a file, `layout` finds its fields and axes, `meaning` checks its units, dates and
place, and `joining` makes one data set of several files. The rules are in
docs/reference/data-files.md.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtime.engine.spec import Spec
from runtime.errors import InputError
from runtime.readers import sources
from runtime.readers.formats import FORMAT_NAMES
from runtime.readers.formats.store import Store
from runtime.readers.layout import roles
from runtime.readers.layout.request import Request
from runtime.readers.meaning.coordinates import Coordinate
from runtime.readers.sources import is_xarray
from runtime.readers.trajectories import Trajectories
from runtime.readers.values import finite_float32

__all__ = [
    "HELP",
    "Coordinate",
    "Trajectories",
    "add_arguments",
    "finite_float32",
    "from_arguments",
    "is_xarray",
    "read",
    "wrap",
]

HELP = f"a {FORMAT_NAMES} file, or a folder of them"
Words = str | Sequence[str] | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading data").add_argument
    add(
        "--axes",
        metavar="A,B,...",
        help="the order of the axes in the file, such as trajectory,time,x,y,channel; default: "
        "inferred",
    )
    add(
        "--fields",
        metavar="A,B,...",
        help="the fields (variables) to read, in the order of the model's channels",
    )
    add(
        "--ignore-coordinates",
        action="store_true",
        help="accept data whose time step or grid spacing is uneven, or whose time step, spacing, "
        "region or levels differ from the model's",
    )


def from_arguments(
    path: Path, args: argparse.Namespace, spec: Spec | None = None, as_release_0_3: bool = False
) -> Trajectories:
    """`read` with the flags of `add_arguments`. Notes go to standard error.

    `as_release_0_3` reads as release 0.3 did, to go on with a run that it began.
    """
    request = _request(spec, args.axes, args.fields, args.ignore_coordinates)
    data = _read(path, dataclasses.replace(request, as_release_0_3=as_release_0_3))
    for note in (*data.notes, *(f"Going on although {text}." for text in data.problems)):
        print(note, file=sys.stderr)
    return data


def read(
    path: Any,
    spec: Spec | None = None,
    axes: Words = None,
    fields: Words = None,
    *,
    ignore_coordinates: bool = False,
) -> Trajectories:
    """Open a file, a folder, or an xarray Dataset or DataArray, and read no frame yet.

    With an engine's `spec`, fields are matched to its channels and converted to its units, and the
    grid and the time step must be its own. The other arguments are the flags of the same names.
    """
    return _read(path, _request(spec, axes, fields, ignore_coordinates))


def _request(spec: Spec | None, axes: Words, fields: Words, ignore_coordinates: bool) -> Request:
    order = roles.parse_axes(axes) if axes else ()
    return Request(spec, order, tuple(roles.split(fields or ())), ignore_coordinates)


def _read(path: Any, request: Request) -> Trajectories:
    data = Trajectories.open(sources.source_of(path), request)
    if data.problems and not request.ignore_coordinates:
        name = sources.IN_MEMORY if is_xarray(path) else path
        lines = [
            f"{name}: {'; '.join(data.problems)}. Resample the data or, to use it as it is, "
            "pass --ignore-coordinates",
            *data.first_frame_problems(),
        ]
        data.close()
        raise InputError("\n".join(lines))
    return data


def wrap(array: np.ndarray | Trajectories) -> Trajectories:
    """An array with the five axes, behind the same interface and checks as a file."""
    if isinstance(array, Trajectories):
        return array
    if is_xarray(array):
        return read(array)
    return Trajectories.open(Store("array", {"": array}), Request(None, roles.ROLES, ()))
