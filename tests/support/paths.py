"""Where the tests find the repository and their data."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"  # files that releases wrote. Never write them again
SHARED_DATA = ROOT.parent / "shared/data"  # public samples, which are not in the repository
