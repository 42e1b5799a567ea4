"""How to install the optional packages, wherever this package itself was installed from."""

import shlex

from runtime.subcommands import PROGRAM


def install_command(extra: str) -> str:
    """It names the extra's own packages, since no registry has ours and the source may be gone."""
    return shlex.join(["pip", "install", *_requirements(extra)])


def _requirements(extra: str) -> list[str]:
    from importlib.metadata import requires  # which is slow to import, and seldom needed

    from packaging.requirements import Requirement

    found: dict[str, None] = {}
    for wanted in map(Requirement, requires(PROGRAM) or ()):
        marker, wanted.marker = wanted.marker, None
        if not marker or not marker.evaluate({"extra": extra}) or marker.evaluate({"extra": ""}):
            continue
        if wanted.name == PROGRAM:  # an extra that includes others
            for other in sorted(wanted.extras):
                found |= dict.fromkeys(_requirements(other))
        else:
            found[str(wanted)] = None
    return list(found)
