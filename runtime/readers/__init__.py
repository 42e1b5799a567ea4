"""One lazy reader for every command. docs/data.md says which files it takes, and how."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from runtime.errors import InputError
from runtime.readers import formats, layouts, roles, sampling
from runtime.readers.coordinates import Coordinate
from runtime.readers.fields import engine_names
from runtime.readers.formats import FORMATS
from runtime.readers.numpy_files import ArrayStore
from runtime.readers.part import Part, Request
from runtime.readers.series import Series
from runtime.readers.store import Store, blame
from runtime.readers.trajectories import Trajectories
from runtime.readers.values import finite_float32
from runtime.spec import Spec

__all__ = [
    "HELP",
    "Coordinate",
    "Trajectories",
    "add_arguments",
    "finite_float32",
    "from_arguments",
    "read",
    "wrap",
]

HELP = f"a {FORMATS} file, or a folder of them"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading data").add_argument
    add("--axes", metavar="A,B,...", help="the stored order, such as trajectory,time,x,y,channel")
    add("--fields", metavar="A,B,...", help="the fields to read, in the order of the channels")
    add(
        "--ignore-coordinates",
        action="store_true",
        help="go on although steps in time or space are uneven, or are not the model's",
    )


def from_arguments(path: Path, args: argparse.Namespace, spec: Spec | None = None) -> Trajectories:
    """`read` with the flags of `add_arguments`. Notes go to standard error."""
    data = read(path, spec, args.axes, args.fields, ignore_coordinates=args.ignore_coordinates)
    for note in (*data.notes, *(f"Going on although {text}." for text in data.problems)):
        print(note, file=sys.stderr)
    return data


def read(
    path: str | os.PathLike[str],
    spec: Spec | None = None,
    axes: str | Sequence[str] | None = None,
    fields: str | Sequence[str] | None = None,
    *,
    ignore_coordinates: bool = False,
) -> Trajectories:
    """Open a file or a folder, and read no frame yet.

    With an engine's `spec`, fields are matched to its channels, and the grid, the spacing and the
    time step must be its own. The other arguments are the flags of the same names.
    """
    order = roles.parse_axes(axes) if axes else ()
    request = Request(spec, order, tuple(roles.split(fields or ())), ignore_coordinates)
    opener = formats.OpenFiles()
    try:
        return _read(Path(path), request, opener)
    except InputError:
        opener.close()  # or a notebook's traceback would lock the file that the user must now mend
        raise


def _read(path: Path, request: Request, opener: formats.OpenFiles) -> Trajectories:
    parts, paths = list[Part](), list[Path]()
    for file in formats.list_files(path):
        store = opener(file)
        parts += _describe(store, file, request, parts[0] if parts else None)
        paths += [file, *store.linked]
    series = Series(parts, opener)
    measured = sampling.measure(series, request.spec)
    if measured.problems and not request.ignore_coordinates:
        uneven = (
            f"{path}: {'; '.join(measured.problems)}. Resample the data; or, if that is close "
            "enough or only a matter of units, pass --ignore-coordinates"
        )
        raise InputError("\n".join([uneven, *series.first_gaps()]))
    rows, frames = map(range, series.shape[:2])
    files = tuple(dict.fromkeys(paths))
    return Trajectories(series, request, measured, rows, frames, files, _notes(series, request))


def wrap(array: np.ndarray | Trajectories) -> Trajectories:
    """An array with the five axes, behind the same interface and checks as a file."""
    if isinstance(array, Trajectories):
        return array
    store, name = ArrayStore(array), Path("the input")
    request = Request(None, roles.ROLES, ())
    series = Series(_describe(store, name, request, None), formats.OpenFiles({name: store}))
    rows, frames = map(range, series.shape[:2])
    return Trajectories(series, request, sampling.measure(series, None), rows, frames, ())


def _describe(store: Store, path: Path, request: Request, first: Part | None) -> list[Part]:
    with blame(path):
        try:
            parts = layouts.describe(store, path, request)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return [part.in_order_of(first) for part in parts] if first else parts


def _notes(series: Series, request: Request) -> tuple[str, ...]:
    first, notes = series.first, []
    if series.axis:
        notes.append(f"The {len(series.parts)} files or groups are joined in time.")
    for role in series.flipped[first]:
        name = first.dimensions.get(role, role)
        notes.append(f"{name} descends in the file. It is read, and written out, ascending.")
    names = first.names or ()
    if request.spec and len(names) > 1 and not (request.fields or engine_names(request.spec)):
        notes.append(
            f"This engine's channels have no names, so the fields are taken in the order "
            f"{','.join(names)}. --fields sets another."
        )
    if first.left_out and not (request.spec or request.fields):
        notes.append(f"Not read, as they are static or on other axes: {', '.join(first.left_out)}.")
    if first.inferred:
        notes.append(first.inferred)
    if first.predicted and request.spec:
        notes.append(
            "The input is itself a forecast. Its frames are taken as real, so trust leaves out "
            "the error that they already have."
        )
    return tuple(notes)
