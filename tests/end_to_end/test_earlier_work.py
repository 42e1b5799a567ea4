"""Work that release 0.3 began, on files that are now read otherwise, goes on as it was begun.

stored/format_1_readings.tar.xz holds what commit 9b4616f left after it was stopped on each of
`write_inputs`, and what it gave for each when it was not stopped.
"""

import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from runtime import read
from tests.support.commands import succeed
from tests.support.earth_data import EAST, NORTH, values, xr
from tests.support.paths import STORED
from training.presets import PRESETS

# For each output, the flags that release 0.3 needed for its input.
RUNS = {
    "ocean.npz": ["--input=ocean_in.nc", "--ensemble=2"],
    "months.nc": ["--input=months_in.nc", "--ignore-coordinates"],
    "levels.h5": ["--input=levels_in.nc", "--axes=time,channel,x,y"],
    "sets.npy": ["--input=sets"],
}
TRAIN = ["training.train", "--data=square_in.nc", "--preset=tiny", "--context=2", "--future=2"]
TRAIN += ["--device=cpu", "--steps=4", "--validation=0", "--output=model.safetensors"]


def write_inputs():
    def ocean(rows, columns):
        lon, lat = np.meshgrid(np.arange(columns), -np.arange(rows))
        dims, shape = ("time", "nlat", "nlon"), (6, rows, columns)
        fields = {name: (dims, values(*shape, seed=i) / 99) for i, name in enumerate("ab")}
        return xr.Dataset(fields, {"lon2": (dims[1:], lon, EAST), "lat2": (dims[1:], lat, NORTH)})

    ocean(5, 7).to_netcdf("ocean_in.nc")
    ocean(8, 8).to_netcdf("square_in.nc")
    plain = ocean(5, 7).reset_coords(drop=True).rename(nlat="x", nlon="y")
    plain.assign_coords(time=xr.date_range("2001", periods=6, freq="MS")).to_netcdf("months_in.nc")
    with h5py.File("months_in.nc", "a") as file:
        file["a"].attrs["units"] = h5py.Empty("S1")
    levels = plain.to_dataarray("level", "u").assign_coords(
        level=("level", [850, 700], {"units": "hPa"})
    )
    levels.transpose("time", ...).to_netcdf("levels_in.nc")
    Path("sets").mkdir()
    for number in range(2):
        with h5py.File(f"sets/s{number}.h5", "w") as file:
            file["scales/sim_time"] = 3.0 * number + np.arange(3)
            for name in "ab":
                task = file.create_dataset(f"tasks/{name}", data=plain[name][3 * number :][:3])
                for axis, label in zip(task.dims, "txy", strict=True):
                    axis.label = label
                task.dims[0].attach_scale(file["scales/sim_time"])


@pytest.fixture
def stored(toy):
    with tarfile.open(STORED / "format_1_readings.tar.xz") as archive:
        archive.extractall(filter="data")
    write_inputs()
    return toy


@pytest.mark.parametrize("output", RUNS)
def test_an_unfinished_run_goes_on(stored, output):
    flags = ["--engine=toy.onnx", "--frames=9", *RUNS[output], f"--output={output}", "--resume"]
    assert "resumed    after" in succeed("runtime.rollout", *flags).out
    np.testing.assert_allclose(read(output), np.load(f"{output}.frames.npy"), atol=1e-5)
    if output.endswith(".npz"):
        with np.load(output) as arrays:  # which checks the checksums
            assert all(len(array) for array in arrays.values())


def test_unfinished_training_goes_on_and_its_model_keeps_its_axes(stored, monkeypatch):
    from training.checkpoint import Checkpoint

    monkeypatch.setitem(PRESETS, "tiny", {"patch": 4, "width": 16, "depth": 1, "heads": 1})
    succeed(*TRAIN, "--resume")
    checkpoint = Checkpoint.load(Path("model.safetensors"))
    assert checkpoint.recipe["loss"] == pytest.approx(float(Path("loss.txt").read_text()), rel=1e-3)
    assert checkpoint.spec.meaning is None
    with xr.open_dataset("square_in.nc") as file:
        np.testing.assert_allclose(
            read("square_in.nc", checkpoint.spec)[0, :, 0], file.a, rtol=1e-6
        )
