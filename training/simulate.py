"""Simulate trajectories of a PDE, to train or test on."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from runtime import backends, cli, files, memory
from training.simulators import anisotropic_diffusion, cahn_hilliard, gray_scott, turbulent_layer

# Each has a default GRID and a function `trajectory(rng, frames, grid)`.
SIMULATORS = {
    "anisotropic-diffusion": anisotropic_diffusion,
    "cahn-hilliard": cahn_hilliard,
    "gray-scott": gray_scott,
    "turbulent-layer": turbulent_layer,
}


def one_by_one(
    pde: str, trajectories: int, seed: int, frames: int, grid: tuple[int, int] | None
) -> Iterator[np.ndarray]:
    """Yield each trajectory (time, channel, x, y). Trajectory i depends on the seed and i alone."""
    simulator = SIMULATORS[pde]

    def one(index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, index])
        return simulator.trajectory(rng, frames, tuple(grid or simulator.GRID))

    threads = backends.default_threads()
    ahead = 4 * threads  # so that a slow disk does not fill the memory
    with ThreadPoolExecutor(threads) as pool, cli.progress_bar(trajectories, "trajectory") as bar:
        for first in range(0, trajectories, ahead):
            for trajectory in pool.map(one, range(trajectories)[first : first + ahead]):
                bar.update()
                yield trajectory


def simulate(
    pde: str, trajectories: int, seed: int, frames: int = 101, grid: tuple[int, int] | None = None
) -> np.ndarray:
    """Return (trajectory, time, channel, x, y), on the simulator's own grid unless one is given."""
    return np.stack(list(one_by_one(pde, trajectories, seed, frames, grid)))


def stream(path: Path, trajectories: Iterator[np.ndarray], count: int) -> tuple[int, ...]:
    """Write a .npy file as its trajectories arrive, and return its shape."""
    # Not through a memory map, where a full disk is a bus error.
    with files.replacing(path) as partial, partial.open("wb") as file:
        for index, trajectory in enumerate(trajectories):
            if index == 0:
                shape = (count, *trajectory.shape)
                header = {"descr": trajectory.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(trajectory.tobytes())
    return shape


def main() -> None:
    parser = cli.parser("training.simulate", __doc__)
    parser.add_argument("pde", choices=SIMULATORS, help="the equation to solve")
    parser.add_argument("--output", type=Path, required=True, help="a .npy or .npz file")
    parser.add_argument(
        "--trajectories", type=cli.positive, default=100, help="how many to simulate; default: 100"
    )
    parser.add_argument(
        "--frames", type=cli.positive, default=101, help="frames in each trajectory; default: 101"
    )
    parser.add_argument(
        "--grid",
        type=cli.positive,
        nargs=2,
        metavar=("X", "Y"),
        help="cells along x and y; default: depends on the equation",
    )
    parser.add_argument(
        "--seed",
        type=cli.natural,
        default=0,
        help="the seed of the random initial states; use another for test data; default: 0",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the output if it exists")
    args = parser.parse_args()

    settings = (args.pde, args.trajectories, args.seed, args.frames, args.grid)
    with files.claimed(args.output, files.ARRAY_SUFFIXES, args.overwrite) as draft:
        trajectories = one_by_one(*settings)
        first = next(trajectories)
        shape, size = (args.trajectories, *first.shape), args.trajectories * first.nbytes
        files.check_room(args.output, size)
        trajectories = itertools.chain([first], trajectories)
        if args.output.suffix.lower() == ".npy":
            stream(draft, trajectories, args.trajectories)
        else:
            memory.check_room(
                2 * size,
                "a .npz file",
                "write a .npy file, which goes to disk one trajectory at a time",
            )
            files.write_arrays(draft, np.stack(list(trajectories)))
    print(f"wrote {args.output}: {shape} as {files.AXES}")


if __name__ == "__main__":
    cli.run(main)
