"""The trained models that ship with the package, each an ONNX engine and a starting state."""

from pathlib import Path

FOLDER = Path(__file__).parent / "models"
DEFAULT = "cahn-hilliard"
# How the SHA-256 of each model's file began in release 0.3.0, with the same weights and step rule.
# An unfinished run names its engine by that, and goes on with today's file.
EARLIER_FILES = {
    "anisotropic-diffusion.onnx": "04060092d195377c693889be449887bf",
    "cahn-hilliard.onnx": "d427ff96c1718024d9b9d5cddad91b00",
    "cahn-hilliard-paper.onnx": "b249167fdfd7b2442c8e3d105a52c8d0",
    "gray-scott.onnx": "596ab70696f002ff3751341bdf5dbf77",
    "turbulent-layer.onnx": "e83d394edbdfa762f82da9077565a4d1",
}


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.onnx"))


def resolve(name_or_path: str | Path) -> Path:
    """The engine of a bundled model's name, or else the path as it is."""
    return FOLDER / f"{name_or_path}.onnx" if str(name_or_path) in names() else Path(name_or_path)


def replaces(path: Path, checksum: str) -> bool:
    """Whether this is a bundled engine, and its earlier file had that SHA-256."""
    is_bundled = path.resolve().parent == FOLDER.resolve()
    return is_bundled and EARLIER_FILES.get(path.name) == checksum[:32]


def start(name: str) -> Path:
    return FOLDER / f"{name}.npy"
