"""Opens a file, a folder or an object in memory as a data set."""

import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime.errors import InputError
from runtime.readers import formats
from runtime.readers.formats.store import Store, errors_naming
from runtime.readers.joining.data_set import DataSet
from runtime.readers.layout import discovery
from runtime.readers.layout.candidates import is_output
from runtime.readers.layout.file_part import Part
from runtime.readers.layout.request import Request
from runtime.readers.meaning import place

IN_MEMORY = Path("the input")
OUR_OUTPUT = "it is an earlier output of this program"

Source = Path | Store


def is_xarray(data: Any) -> bool:
    """Without importing xarray: whoever has one of its objects has done so."""
    xarray = sys.modules.get("xarray")
    return bool(xarray and isinstance(data, xarray.Dataset | xarray.DataArray | xarray.DataTree))


def source_of(data: Any) -> Source:
    if is_xarray(data):
        from runtime.readers.formats import xarray_files

        return xarray_files.wrap(data)
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"read takes a path or an xarray object, not a {type(data).__name__}")
    return Path(data)


def open_data(source: Source, request: Request) -> tuple[DataSet, tuple[Path, ...]]:
    """The data set, and every file that it reads."""
    opener = formats.OpenFiles({} if isinstance(source, Path) else {IN_MEMORY: source})
    try:
        files, others = (
            formats.list_files(source) if isinstance(source, Path) else ([IN_MEMORY], [])
        )
        left_out = {entry.name: formats.why_unread(entry) for entry in others}
        parts, paths, outputs = list[Part](), list[Path](), list[Path]()
        for file in _inputs_among(files, opener, outputs) if not request.as_release_0_3 else files:
            if request.origin is None and not request.as_release_0_3:
                marks = [*request.meaning.place, *(parts[-1].grid.place if parts else ())]
                request = dataclasses.replace(request, origin=place.origin_of(marks))
            store = opener(file)
            with errors_naming(file):
                try:
                    parts += discovery.describe(store, file, request)
                except InputError as error:
                    raise InputError(f"{file}: {error}") from None
            paths += [*[file] * (file is not IN_MEMORY), *store.linked]
        left_out |= {file.name: OUR_OUTPUT for file in outputs}
        return DataSet(parts, opener, request, left_out), tuple(dict.fromkeys(paths))
    except InputError:
        opener.close()  # or a notebook's traceback would lock the file that the user must now mend
        raise


def _inputs_among(
    files: list[Path], opener: formats.OpenFiles, outputs: list[Path]
) -> Iterator[Path]:
    """Our own outputs go to `outputs`, unless there is nothing else."""
    for file in files:
        if is_output(opener(file)):
            outputs.append(file)
        else:
            yield file
    if len(outputs) == len(files):
        outputs.clear()
        yield from files
