"""A file's arrays as fields with known axes, and the choice of channels among them."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime.errors import InputError
from runtime.readers.roles import CHANNEL, Order
from runtime.readers.store import Variable
from runtime.spec import Spec

MOST_CHANNELS = 4096  # of one array; a longer axis is something else
MOST_NUMBERED = 4
SPLITS = {"train", "training", "val", "valid", "validation", "test"}


@dataclass(frozen=True)
class Field:
    """It is repeated along any axis that it lacks. A tensor has two channel axes."""

    variable: Variable
    order: Order
    names: tuple[str, ...]  # one for each channel; "" where the file has none
    units: tuple[str, ...]

    def size(self, role: str) -> int:
        return size(self.variable, self.order, role)


class Channel(NamedTuple):
    field: Field
    component: int

    @property
    def name(self) -> str:
        return self.field.names[self.component]

    @property
    def units(self) -> str:
        return self.field.units[self.component]


def size(variable: Variable, order: Order, role: str) -> int:
    return math.prod(n for n, found in zip(variable.shape, order, strict=True) if found == role)


def is_placeholder(name: str) -> bool:
    """Whether it is a name that a program gives for want of one."""
    return bool(re.fullmatch(r"|frames|data|array|(channel|arr)_\d+|__xarray_.*", name.casefold()))


def engine_names(spec: Spec | None) -> tuple[str, ...]:
    return () if spec is None or all(map(is_placeholder, spec.channels)) else spec.channels


def make_field(
    variable: Variable, order: Order, labels: Sequence[str] = (), units: Sequence[str] = ()
) -> Field:
    count = size(variable, order, CHANNEL)
    if count > MOST_CHANNELS:
        raise InputError(f"it has {count} channels, and the limit is {MOST_CHANNELS}; check --axes")
    if len(labels) != count:
        base = "" if is_placeholder(variable.base) else variable.base
        labels = [base] if count == 1 else [""] * count
    if len(units) != count:
        units = [str(variable.attrs.get("units", ""))] * count
    return Field(variable, order, tuple(labels), tuple(units))


def _matching(word: str, spellings: Sequence[Sequence[str]]) -> list[int]:
    """Case counts only where it tells two names apart, as T from t."""
    exact = [i for i, names in enumerate(spellings) if word in names]
    word = word.casefold()
    return exact or [i for i, names in enumerate(spellings) if word in map(str.casefold, names)]


def _spellings(variable: Variable) -> tuple[str, ...]:
    return variable.name, variable.base, variable.group


def narrow(
    variables: list[Variable], wanted: Sequence[str], spec: Spec | None
) -> tuple[list[Variable], bool]:
    """The arrays that `--fields` or the engine name, and true; or else all of them, and false."""
    words, found = wanted or engine_names(spec), []
    spellings = [_spellings(variable) for variable in variables]
    for word in (word.strip("/") for word in words):
        # A component, such as velocity_x, lies in the array of its vector.
        vector = re.sub(r"_([xyXY]{1,2}|\d+)$", "", word)
        hits = _matching(word, spellings) or _matching(vector, spellings)
        found.append([variables[i] for i in hits])
    named = bool(found) and all(found)
    for rivals in found if named else [variables]:
        _refuse_alternatives([variable for variable in rivals if len(variable.shape) > 2])
    return [v for v in variables if not named or any(v in hits for hits in found)], named


def _refuse_alternatives(variables: list[Variable]) -> None:
    counts = Counter(variable.base for variable in variables)
    rivals = [v.group or v.name for v in variables if counts[v.base] > 1]
    rivals += [v.name for v in variables if v.base.casefold() in SPLITS]
    if len(rivals := list(dict.fromkeys(rivals))) > 1:
        raise InputError(
            f"it holds separate sets of data ({_some(rivals)}); "
            f"choose one, as in --fields {rivals[0]}"
        )


def choose(fields: Sequence[Field], wanted: Sequence[str], spec: Spec | None) -> list[Channel]:
    """The channels to read, in the order of the engine, of `--fields` or of the file."""
    channels = [Channel(field, i) for field in fields for i in range(len(field.names))]
    labels = [label(channel, number, len(fields)) for number, channel in enumerate(channels)]
    if wanted:
        spellings = [(*_aliases(c), *_spellings(c.field.variable)) for c in channels]
        picks = []
        for word in wanted:
            hits = _matching(word.strip("/"), spellings)
            if not hits and word.isdecimal() and int(word) < len(channels):
                hits = [int(word)]
            if not hits:
                raise InputError(f"it has no field {word} on the grid, only {_some(labels)}")
            picks += hits
        channels, labels = [channels[i] for i in picks], [labels[i] for i in picks]
    if spec is None:
        if not wanted:
            _refuse_numbered([field.variable for field in fields])
        return channels

    names, count = engine_names(spec), len(spec.channels)
    matches = [_matching(name, list(map(_aliases, channels))) for name in names]
    if names and all(len(hits) == 1 for hits in matches):
        return [channels[hits[0]] for hits in matches]
    unnamed = not names or all(is_placeholder(channel.name) for channel in channels)
    if len(channels) == count and (count == 1 or unnamed or wanted):
        return channels
    takes = f"{count} channel{'s' * (count > 1)}" + (f" ({', '.join(names)})" if names else "")
    remedy = f"; pick them in the engine's order, as in --fields {','.join(labels[:count])}"
    raise InputError(
        f"this engine takes {takes}, and {'--fields gives' if wanted else 'the file has'} "
        f"{len(labels)} ({_some(labels)}){remedy if len(labels) >= count else ''}"
    )


def _refuse_numbered(variables: list[Variable]) -> None:
    """u_1 and u_2 are components, but a long run of numbers may as well be anything."""
    patterns = Counter(re.sub(r"\d+", "0", variable.name) for variable in variables)
    if max(patterns.values()) > MOST_NUMBERED:
        raise InputError(
            f"its arrays {_some([v.name for v in variables])} could be frames, trajectories or "
            "channels; stack them, save each to its own file, or list the channels in --fields"
        )


def label(channel: Channel, number: int, fields: int) -> str:
    """What `--fields` calls a channel."""
    if channel.name or fields == 1:
        return channel.name or str(number)
    base = channel.field.variable.base
    return f"{base}_{channel.component}" if len(channel.field.names) > 1 else base


def _aliases(channel: Channel) -> tuple[str, ...]:
    variable = channel.field.variable
    name = channel.name or f"{variable.base}_{channel.component}"
    return name, f"{variable.group}/{name}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
