"""Exact conversions between units, by UDUNITS. It loads only when two spellings differ."""

import functools
import math
import re

SAME = 1.0, 0.0
# Spellings that files use, and that UDUNITS refuses or takes for something else.
RESPELT = {
    r"(?i)\b(?:deg(?:rees?)?[ .]*|° )(c|k|f)(?:elsius|entigrade|elvin|ahrenheit)?\b": (
        lambda found: f"deg{found[1].upper()}"
    ),
    r"^([CF])$": r"deg\1",
    r"(?i)^(mb|hpa)$": "hPa",
    r"^ms(\^|\*\*)?-1$": "m s-1",
    r"(?i)^(dimensionless|unitless|none|fraction|\(0 - 1\)|-)$": "1",
}


@functools.lru_cache(1024)
def conversion(source: str, target: str) -> tuple[float, float] | None:
    """The scale and offset from one to the other, if any is exact. "" agrees with all."""
    if source == target or not (source and target):
        return SAME
    import cf_units

    texts = [source, target]
    for pattern, spelling in RESPELT.items():
        texts = [re.sub(pattern, spelling, text.strip()) for text in texts]  # type: ignore[call-overload]
    try:
        with cf_units.suppress_errors():
            ours, theirs = map(cf_units.Unit, texts)
            offset, one, far = (ours.convert(value, theirs) for value in (0.0, 1.0, 2.0**20))
    except ValueError:
        return SAME if texts[0].casefold() == texts[1].casefold() else None
    # UDUNITS also inverts, takes logarithms, drops angles and gives a month a fixed length.
    scale = (far - offset) / 2**20
    angles = {"rad" in unit.definition for unit in (ours, theirs)}
    months = {bool(re.search(r"(?i)month|year|yr", text)) for text in texts}
    linear = math.isfinite(scale) and math.isclose(one - offset, scale, rel_tol=1e-6)
    if not linear or len(angles) > 1 or len(months) > 1:
        return None
    return float(f"{scale:.14g}"), float(f"{offset:.14g}")


def factor(source: str, target: str) -> float | None:
    """For a difference, such as a step."""
    found = conversion(source, target)
    return found[0] if found else None


def level(value: float, units: str) -> str:
    """In one spelling: pressures in hPa, and heights and depths in m."""
    for usual in ("hPa", "m") if units else ():
        if scale := factor(units, usual):
            return f"{value * scale:.6g} {usual}"
    return f"{value:.6g} {units}".strip()
