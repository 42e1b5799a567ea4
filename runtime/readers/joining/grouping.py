"""Chooses each part's channels, and groups the parts by the fields that they hold."""

from dataclasses import replace

from runtime.errors import InputError
from runtime.readers.layout import fields, inference
from runtime.readers.layout.fields import UNASKED, Channel, names_of
from runtime.readers.layout.file_part import Part
from runtime.readers.layout.request import Request
from runtime.readers.layout.roles import TIME

STATIC_FILE = "it has no time axis"


def group(parts: list[Part], request: Request, left_out: dict[str, str]) -> list[list[Part]]:
    """One group; or where each field has files of its own, one for each. Adds to `left_out`."""
    by_fields: dict[frozenset[str], list[Part]] = {}
    for part in parts:
        changing = [field for field in part.fields if TIME in field.order] or part.fields
        names = frozenset(field.variable.base.casefold() for field in changing)
        by_fields.setdefault(names, []).append(part)
    every = [name for names in by_fields for name in names]
    apart = len(set(every)) == len(every) and not any(map(fields.is_placeholder, every))
    if len(by_fields) > 1 and apart and all(by_fields):
        groups = _side_by_side(list(by_fields.values()), request, left_out)
    else:
        chosen = [replace(p, channels=_pick([_checked_grid(p, request)], request)) for p in parts]
        groups = [[_in_order_of(part, chosen[0]) for part in chosen]]
    for part in {part.path: part for held in groups for part in reversed(held)}.values():
        read = {channel.field for channel in part.channels}
        left_out |= {field.variable.name: UNASKED for field in part.fields if field not in read}
        left_out |= part.left_out
    return groups


def _side_by_side(
    groups: list[list[Part]], request: Request, left_out: dict[str, str]
) -> list[list[Part]]:
    timed = [held for held in groups if held[1:] or held[0].time or held[0].lengths[1] > 1]
    left_out |= {held[0].path.name: STATIC_FILE for held in groups if timed and held not in timed}
    channels, found = _pick([held[0] for held in timed or groups], request), []
    for first, *others in timed or groups:
        if not (own := tuple(channel for channel in channels if channel.field in first.fields)):
            left_out |= {part.path.name: UNASKED for part in (first, *others)}
            continue
        found.append([replace(_checked_grid(first, request), channels=own)])
        for part in others:
            same = _pick([part], Request(None, (), tuple(channel.label for channel in own)))
            same = tuple(c._replace(slot=own[min(c.slot, len(own) - 1)].slot) for c in same)
            found[-1].append(replace(part, channels=same))
    return found


def _pick(parts: list[Part], request: Request) -> tuple[Channel, ...]:
    held, path = [field for part in parts for field in part.fields], parts[0].path
    try:
        chosen = fields.choose(held, request.fields, request.spec, parts[0].left_out)
    except InputError as error:
        raise InputError(f"{path.parent if parts[1:] else path}: {error}") from None
    return tuple(channel._replace(slot=slot) for slot, channel in enumerate(chosen))


def _checked_grid(part: Part, request: Request) -> Part:
    if request.spec and part.grid.shape != request.spec.grid:
        error = inference.wrong_grid(part.main, [part.order] if part.order else [], request.spec)
        raise InputError(f"{part.path}: {error}")
    return part


def _in_order_of(part: Part, first: Part) -> Part:
    """The files of a folder may list the same fields in different orders."""
    ours, theirs = ([name.casefold() for name in names_of(p.channels) or ()] for p in (part, first))
    if ours == theirs or sorted(set(ours)) != sorted(theirs):
        return part
    channels = (part.channels[ours.index(name)]._replace(slot=i) for i, name in enumerate(theirs))
    return replace(part, channels=tuple(channels))
