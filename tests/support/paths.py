"""Where the tests find the repository and their data."""

import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"  # files that releases wrote. Never write them again
SHARED_DATA = ROOT.parent / "shared/data"  # public samples, which are not in the repository
SCRIPT = Path(sysconfig.get_path("scripts"), "diffusion-rollout")
