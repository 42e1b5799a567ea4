"""Exact conversions between units as the CF conventions spell them, by Pint."""

import functools
import math
import re
from typing import Any

SAME = 1.0, 0.0
# Pint takes a second to load, which the units of ordinary coordinates are spared.
SIZES = {
    "s sec secs second seconds": ("time", 1),
    "min mins minute minutes": ("time", 60),
    "h hr hrs hour hours": ("time", 3600),
    "d day days": ("time", 86400),
    "month months": ("months", 1),
    "yr year years": ("months", 12),
    "Pa pa pascal pascals": ("pressure", 1),
    "hPa hpa hectopascal hectopascals mb mbar millibar millibars": ("pressure", 100),
    "kPa kpa": ("pressure", 1000),
    "dbar decibar decibars": ("pressure", 10000),
    "m meter meters metre metres": ("length", 1),
    "km": ("length", 1000),
}
USUAL = {name: size for names, size in SIZES.items() for name in names.split()}
# Spellings that files use, and that Pint refuses or takes for something else.
RESPELT: dict[str, Any] = {
    r"(?i)(?:\bdeg(?:rees?)?[ ._]*|° ?)(c|k|f)(?:elsius|entigrade|elvin|ahrenheit)?\b": (
        lambda found: f"deg{found[1].upper()}"
    ),
    r"^([CF])$": r"deg\1",
    r"(?i)^degrees?[_ ]?(north|east|true|[net])$": "degree",
    r"(?i)\b(mb|hpa)\b": "hPa",
    r"\bpa\b": "Pa",  # not a picoyear
    r"^([ck]?m)s(\^|\*\*)?-([12])$": r"\1 s-\3",
    r"^gpm$": "m",
    r" per ": "/",
    r"²": "2",
    r"³": "3",
    r"\bpp([mb])v?\b": lambda found: "umol/mol" if found[1] == "m" else "nmol/mol",
    r"(?i)^(dimensionless|unitless|none|fraction|\(0 - 1\)|-)$": "1",
    r"\b[A-Z](?:[a-z]{3,}|[A-Z]{3,})\b": lambda found: found[0].lower(),  # Kelvin, METERS
    r"^10(\^|\*\*|(?=-))(?=-?\d)": "1e",
    r"(?<=[\w)])\.(?=[^\W\d])": " ",  # m.s-1
    r"(?<=[^\W\d]|\))(?<![\d.][eE])(?=-?\d)": "**",  # m2 s-2
}
SCALED = re.compile(r"(\d+\.?\d*(?:[eE][-+]?\d+)?)?[ *]*(.*)", re.DOTALL)


@functools.cache
def _registry() -> Any:
    """Our own: that of `cf_xarray.units` would replace the one that the caller's program uses."""
    import pint

    return pint.UnitRegistry()


def _parse(text: str) -> tuple[float, Any, set[str]]:
    """A number, the unit that it multiplies, and the kinds of unit that are named."""
    registry = _registry()
    number, rest = SCALED.findall(text)[0]
    unit = registry.parse_units("1" * rest.startswith("/") + rest)
    kinds = set()
    for word in re.findall(r"[^\W\d]+", rest):
        name, root = registry.get_name(word), str(registry.get_root_units(word)[1])
        kinds.add("month" if re.search("month|(?<!_)year", name) else root)
    return float(number or 1), unit, kinds - {"dimensionless"}


@functools.lru_cache(1024)
def conversion(source: str, target: str) -> tuple[float, float] | None:
    """The scale and offset from one to the other, if any is exact. "" agrees with all."""
    if source == target or not (source and target):
        return SAME
    if source in USUAL and target in USUAL:
        (ours, size), (theirs, other) = USUAL[source], USUAL[target]
        return (size / other, 0.0) if ours == theirs else None
    texts = [source, target]
    for pattern, spelling in RESPELT.items():
        texts = [re.sub(pattern, spelling, text.strip()) for text in texts]
    convert = _registry().convert
    try:
        (a, ours, our_kinds), (b, theirs, their_kinds) = map(_parse, texts)
        offset, one, far = (convert(a * value, ours, theirs) / b for value in (0.0, 1.0, 2.0**20))
    except Exception:  # Pint's parser lets errors of many kinds through
        return SAME if texts[0].casefold() == texts[1].casefold() else None
    # Pint also drops angles, gives a month a fixed length, and equates kg/kg with mol/mol.
    unshared = our_kinds ^ their_kinds
    ratios = ours.dimensionless and our_kinds and their_kinds
    if (ratios and unshared) or unshared & {"radian", "month"}:
        return None
    scale = (far - offset) / 2**20
    if not (0 < scale < math.inf and math.isclose(one - offset, scale, rel_tol=1e-6)):
        return None
    return float(f"{scale:.14g}"), float(f"{offset:.14g}")


def factor(source: str, target: str) -> float | None:
    """For a difference, such as a step. Case counts only where it can, as in Mm and mm."""
    found = conversion(source, target) or conversion(source.lower(), target.lower())
    return found[0] if found else None


def is_pressure(text: object) -> bool:
    return USUAL.get(str(text).lower(), ("",))[0] == "pressure"


def level(value: float, units: str, down: bool = False) -> str:
    """In one spelling: pressures in hPa, and heights in m, and depths in "m deep"."""
    for usual in ("hPa", "m") if units else ():
        if scale := factor(units, usual):
            deep = " deep" if down and usual == "m" and value > 0 else ""
            return f"{value * scale:.6g} {usual}{deep}"
    return f"{value:.6g} {units}".strip()
