"""A file's arrays as fields with known axes, and the choice of channels among them."""

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime.engine.spec import Spec
from runtime.errors import InputError
from runtime.readers.formats.store import Variable
from runtime.readers.layout.roles import Order

MOST_CHANNELS = 4096  # of one array; a longer axis is something else
MOST_NUMBERED = 4
UNASKED = "neither --fields nor the engine names it"
SPLITS = {"train", "training", "val", "valid", "validation", "test"}


@dataclass(frozen=True, eq=False)
class Field:
    """It is repeated along any axis that it lacks. It may have several channel axes."""

    variable: Variable
    order: Order
    names: tuple[str, ...]  # one for each channel; "" where the file has none
    units: tuple[str, ...]
    levels: tuple[str, ...]
    strides: tuple[int, ...] = ()  # for each axis, in trajectories, if several axes hold them
    relabelled: bool = False  # whether release 0.3 saw no names for its channels


class Channel(NamedTuple):
    field: Field
    component: int
    label: str  # what `--fields` calls it
    slot: int = 0  # its place among those that are read

    @property
    def name(self) -> str:
        return self.field.names[self.component]

    @property
    def units(self) -> str:
        return self.field.units[self.component]

    @property
    def level(self) -> str:
        return self.field.levels[self.component]


def size(variable: Variable, order: Order, role: str) -> int:
    return math.prod(n for n, found in zip(variable.shape, order, strict=True) if found == role)


@functools.lru_cache(MOST_CHANNELS)
def is_placeholder(name: str) -> bool:
    """Whether it is a name that a program gives for want of one."""
    return bool(re.fullmatch(r"|frames|data|array|(channel|arr)_\d+|__xarray_.*", name.casefold()))


def engine_names(spec: Spec | None) -> tuple[str, ...]:
    return () if spec is None or all(map(is_placeholder, spec.channels)) else spec.channels


def at_level(name: str, level: str) -> str:
    """u at 850 hPa is u_850."""
    return f"{name}_{level.partition(' ')[0]}" if level else name


def _matching(word: str, spellings: Sequence[Sequence[str]]) -> list[int]:
    """Case counts only where it tells two names apart, as T from t."""
    exact = [i for i, names in enumerate(spellings) if word in names]
    word = word.casefold()
    return exact or [i for i, names in enumerate(spellings) if word in map(str.casefold, names)]


def _spellings(variable: Variable) -> tuple[str, ...]:
    return variable.name, variable.base, variable.group


def arrays_named(variables: list[Variable], word: str) -> list[Variable]:
    """A component or a level, such as velocity_x or u_850, lies in the array of its field."""
    spellings = [(*_spellings(variable), *variable.labels) for variable in variables]
    stem = re.sub(r"_([xyzXYZ]{1,2}|-?[\d.]+(e[-+]\d+)?)$", "", word := word.strip("/"))
    return [variables[i] for i in _matching(word, spellings) or _matching(stem, spellings)]


def select_named(variables: list[Variable], words: Sequence[str]) -> list[Variable]:
    """The arrays that the words name, if each names some; or else all of them."""
    found = [arrays_named(variables, word) for word in words]
    found = found if found and all(found) else [variables]
    for alternatives in found:
        _refuse_alternatives([variable for variable in alternatives if len(variable.shape) > 2])
    return [variable for variable in variables if any(variable in hits for hits in found)]


def _refuse_alternatives(variables: list[Variable]) -> None:
    counts = Counter(variable.base for variable in variables)
    alternatives = [v.group or v.name for v in variables if counts[v.base] > 1]
    alternatives += [v.name for v in variables if v.base.casefold() in SPLITS]
    if len(alternatives := list(dict.fromkeys(alternatives))) > 1:
        raise InputError(
            f"it holds separate sets of data ({short_list(alternatives)}); "
            f"choose one, as in --fields {alternatives[0]}"
        )


def choose(
    fields: Sequence[Field], wanted: Sequence[str], spec: Spec | None, left_out: Mapping[str, str]
) -> list[Channel]:
    """The channels to read, in the order of the engine, of `--fields` or of the file."""
    channels = [Channel(field, i, "") for field in fields for i in range(len(field.names))]
    channels = [c._replace(label=_label(c, n, len(fields))) for n, c in enumerate(channels)]
    meaning = spec.meaning if spec else None
    # A model with no `Meaning` knows an array's levels and components by their numbers.
    aliases = (_numbered, _named) if spec and not meaning else (_named, _numbered)
    names = engine_names(spec)

    def refuse_left_out(words: Sequence[str]) -> None:
        arrays = [Variable(name, (), np.dtype(float)) for name in left_out]
        for word in words:
            if not arrays_named([f.variable for f in fields], word) and (
                hit := arrays_named(arrays, word)
            ):
                raise InputError(f"{hit[0].name} cannot be read: {left_out[hit[0].name]}")

    if wanted:
        picks = []
        ways = aliases if any(field.relabelled for field in fields) else (_named, _numbered)
        for word in (word.strip("/") for word in wanted):
            spellings = (
                [(*alias(c), *_spellings(c.field.variable)) for c in channels] for alias in ways
            )
            hits = next(filter(None, (_matching(word, known) for known in spellings)), [])
            if not hits and word.isdecimal() and int(word) < len(channels):
                hits = [int(word)]
            if not hits:
                refuse_left_out([word])
                held = short_list([channel.label for channel in channels])
                raise InputError(f"it has no field {word} on the grid, only {held}")
            picks += hits
        channels = [channels[i] for i in picks]
    if spec is None:
        if not wanted:
            _refuse_numbered([field.variable for field in fields])
        return channels

    levels = meaning.levels if meaning and meaning.levels else [""] * len(names)
    stems = {name.rpartition("_")[0].rpartition("/")[2].casefold() for name in names}
    # Channels with no names can match only by number, and a wrong order of axes makes many.
    findable = any(any(f.names) or f.variable.base.casefold() in stems for f in fields)
    for alias in aliases if names and findable else ():
        known = list(map(alias, channels))
        pairs = zip(names, levels, strict=True)
        matches = [_matching(at_level(*pair), known) or _matching(pair[0], known) for pair in pairs]
        if all(len(hits) == 1 for hits in matches):
            return [channels[hits[0]] for hits in matches]
    count, labels = len(spec.channels), [channel.label for channel in channels]
    unnamed = all(is_placeholder(channel.name) for channel in channels)
    unnamed |= not meaning and len(fields) == 1 and fields[0].relabelled
    refuse_left_out(() if wanted else names)
    if len(channels) == count and (count == 1 or not names or unnamed or wanted):
        return channels
    takes = f"{count} channel{'s' * (count > 1)}" + (f" ({short_list(names)})" if names else "")
    remedy = f"; pick them in the engine's order, as in --fields {','.join(labels[:count])}"
    raise InputError(
        f"this engine takes {takes}, but {'--fields gives' if wanted else 'the file has'} "
        f"{len(labels)} ({short_list(labels)}){remedy if len(labels) >= count else ''}"
    )


def names_of(channels: Sequence[Channel]) -> tuple[str, ...] | None:
    names = [channel.label for channel in channels]
    if len({c.field for c in channels}) == 1 and all(is_placeholder(c.name) for c in channels):
        return None
    if len(set(names)) < len(names):  # the same name in two groups
        names = [f"{c.field.variable.group}/{c.label}" for c in channels]
    return None if all(map(is_placeholder, names)) else tuple(names)


def _refuse_numbered(variables: list[Variable]) -> None:
    """u_1 and u_2 are components, but a long run of numbers may as well be anything."""
    patterns = Counter(re.sub(r"\d+", "0", variable.name) for variable in variables)
    if max(patterns.values()) > MOST_NUMBERED:
        raise InputError(
            f"its arrays {short_list([v.name for v in variables])} could be frames, "
            "trajectories or channels; stack them, save each to its own file, or list the channels "
            "in --fields"
        )


def _label(channel: Channel, number: int, fields: int) -> str:
    if channel.name or fields == 1:
        return channel.name or str(number)
    return _numbered(channel)[0] if len(channel.field.names) > 1 else channel.field.variable.base


def _named(channel: Channel) -> tuple[str, ...]:
    variable = channel.field.variable
    name = channel.name or f"{variable.base}_{channel.component}"
    return name, f"{variable.group}/{name}", at_level(name, channel.level)


def _numbered(channel: Channel) -> tuple[str, ...]:
    variable = channel.field.variable
    if len(channel.field.names) == 1:
        return _named(channel)
    return f"{variable.base}_{channel.component}", f"{variable.name}_{channel.component}"


def short_list(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
