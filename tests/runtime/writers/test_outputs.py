"""What the four kinds of output hold, with and without an ensemble."""

import dataclasses
import gc
import hashlib
import json
import os
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import runtime
from runtime.writers import SUFFIXES
from tests.support import toy_rollout
from tests.support.commands import refusal, succeed
from tests.support.data_files import labelled
from tests.support.denoisers import write_bare_engine

xr = pytest.importorskip("xarray")

ROLLOUT = "runtime.rollout"
NAMES = ("frames", "uncertainty", "step", "trusted")


def load(path):
    """Every array, by a library that is not ours."""
    if path.endswith(".npy"):
        return {"frames": np.load(path)}
    if path.endswith(".npz"):
        with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
            assert archive.testzip() is None
            return dict(arrays)
    with xr.open_dataset(path, engine="netcdf4" if path.endswith(".nc") else "h5netcdf") as file:
        return {name: array.values for name, array in file.data_vars.items()}


def assert_holds(path, result):
    saved = load(path)
    for name in NAMES[: 1 if path.endswith(".npy") else None]:
        np.testing.assert_array_equal(saved[name], getattr(result, name), name, strict=True)
    return saved


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_output_holds_the_result_and_reads_back(toy, suffix):
    path = f"out{suffix}"
    summary = json.loads(succeed(ROLLOUT, *toy.flags, "--output", path, "--batch=2", "--json").out)
    result = toy.engine.rollout(toy.start, 23)
    assert len(np.unique(result.step)) > 1 and 0 < result.trusted.mean() < 1
    assert_holds(path, result)
    assert (summary["windows"], summary["mean_step"]) == (result.windows, result.mean_step)
    assert summary["trusted_fraction"] == result.trusted.mean()
    np.testing.assert_array_equal(runtime.read(path, toy.engine.spec), result.frames)
    assert sorted(os.listdir()) == [path, "start.npy", "toy.onnx"]


@pytest.mark.parametrize("path", ["out.nc", "out.h5"])
def test_coordinates_names_and_units_are_carried_on(toy, path):
    calendar = {"units": "days since 2000-02-27", "calendar": "360_day"}
    lon = ("lon", np.arange(5, dtype="f4") * 2.5, {"units": "degrees_east"})
    source = labelled(toy.start, time=("time", [0, 2, 4], calendar), lon=lon, lat=-np.arange(7.0))
    source.transpose("run", "time", "lat", "lon").to_netcdf("in.nc")
    flags = [*toy.flags, "--input=in.nc", "--given=2", f"--seed={2**64 - 1}"]
    succeed(ROLLOUT, *flags, "--output", path)
    with xr.open_dataset(path) as out:
        assert out.frames.dims == ("trajectory", "time", "channel", "lon", "lat")
        assert [str(t)[:10] for t in out.time.values[:2]] == ["2000-03-01", "2000-03-03"]
        assert out.time.encoding["calendar"] == "360_day"
        assert out.lon.attrs["units"] == "degrees_east"
        np.testing.assert_array_equal(out.lon, source.lon, strict=True)
        np.testing.assert_array_equal(out.lat, source.lat[::-1])
        assert out.frames.sel(channel="b").channel_units == "m s-1"
        checksum = hashlib.sha256(Path("toy.onnx").read_bytes()).hexdigest()
        run = {"engine": "toy.onnx", "engine_sha256": checksum, "seed": 2**64 - 1, "tau": 5}
        assert out.attrs.items() >= (run | {"samples": 2, "ddim_steps": 1, "given": 2}).items()
    succeed(ROLLOUT, *toy.flags, "--input", path, "--output=next.nc")
    with xr.open_dataset("next.nc", decode_times=False) as out:
        assert out.time.values[:2].tolist() == [50, 52]
        assert out.channel_units.values.tolist() == ["K", "m s-1"]


@pytest.mark.parametrize(
    ("stamps", "expected"),
    [(None, [3, 4]), ([7, 8, 9], [10, 11]), (np.float32([0, 0.1, 0.2]), [0.3, 0.4])],
)
def test_time_goes_on_from_the_input(toy, stamps, expected):
    labelled(toy.start, **({} if stamps is None else {"time": stamps})).to_netcdf("in.nc")
    runtime.forecast(toy.engine, runtime.read("in.nc"), "out.nc", 2)
    with xr.open_dataset("out.nc") as out:
        np.testing.assert_allclose(out.time, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        (("step", "lat", "lon"), ("time", "x", "y")),
        (("Zeit", "ξ", "η"), ("Zeit", "ξ", "η")),
        (("frames", "a/b", " y "), ("time", "x", "y")),
    ],
)
def test_any_name_stays_text_and_the_output_reads_back(toy, dims, expected):
    names, units = ["T/°C {0} $x$", "frames\n'\""], ["days since $\\", "µm/s²"]
    with h5py.File("in.h5", "w") as file:
        file["u"], file["channel"], file["units"] = toy.start, names, units
        for dim, label in zip(file["u"].dims, ("run", dims[0], "channel", *dims[1:]), strict=True):
            dim.label = label
    runtime.forecast(toy.engine, runtime.read("in.h5", axes="NTCXY", fields="0,1"), "out.nc", 4)
    with xr.open_dataset("out.nc", engine="netcdf4") as out:
        assert out.frames.dims == ("trajectory", expected[0], "channel", *expected[1:])
        assert out.channel.values.tolist() == names
    back = runtime.read("out.nc")
    assert (back.channels, back.units) == (tuple(names), tuple(units))
    np.testing.assert_array_equal(back, toy.engine.rollout(toy.start, 4).frames)


def test_a_file_name_that_is_not_utf8_is_recorded(toy):
    name = os.fsdecode(b"caf\xe9.npy")
    os.rename("start.npy", name)
    runtime.forecast(toy.engine, runtime.read(name), os.fsdecode(b"\xe9.h5"), 2)
    with h5py.File(b"\xe9.h5") as file:
        assert file.attrs["input"].startswith("caf")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_ensemble_holds_its_members_with_their_mean_and_spread(toy, suffix, monkeypatch):
    monkeypatch.setattr("runtime.writers.contents.BLOCK_VALUES", 500)
    path = f"out{suffix}"
    run = succeed(ROLLOUT, *toy.flags, "--output", path, "--ensemble=4")
    assert "3 trajectories × 4 members × 23 frames" in run.out
    starts, members = np.divmod(np.arange(12), 4)
    result = toy.engine.rollout(toy.start[starts], 23, ids=starts, members=members)
    saved = assert_holds(path, result)
    np.testing.assert_array_equal(saved["frames"][::4], toy.engine.rollout(toy.start, 23).frames)
    np.testing.assert_array_equal(runtime.read(path), result.frames)
    if suffix == ".npy":
        assert "only the ensemble's members" in run.err
        return
    grouped = result.frames.reshape(3, 4, *result.frames.shape[1:]).astype(np.float64)
    np.testing.assert_allclose(saved["ensemble_mean"], grouped.mean(axis=1), rtol=1e-6)
    np.testing.assert_allclose(saved["ensemble_spread"], grouped.std(axis=1, ddof=1), rtol=1e-6)
    assert saved["ensemble_spread"].min() > 0
    np.testing.assert_array_equal(
        runtime.read(path, fields="ensemble_mean"), saved["ensemble_mean"]
    )
    if suffix == ".nc":
        with xr.open_dataset(path) as out:
            by_member = out.frames.set_index(trajectory=["start_index", "member"]).unstack()
            np.testing.assert_array_equal(by_member.sel(start_index=1, member=2), grouped[1, 2])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_diverging_trajectory_does_not_cost_the_others(toy, suffix):
    toy.start[1, -1, 0, 0, 0] = toy_rollout.POISON
    np.save("start.npy", toy.start)
    with pytest.raises(runtime.DivergedError) as failure:
        toy.engine.rollout(toy.start, 23)
    result = failure.value.result
    assert result.step[[0, 2]].all() and result.step[1, 0] and not result.step[1, -1]
    Path(f"out{suffix}").write_text("mine")
    message = refusal(ROLLOUT, *toy.flags, f"--output=out{suffix}", "--overwrite")
    assert str(failure.value) in message and "--resume" not in message
    assert_holds(f"out.diverged{suffix}", result)
    assert Path(f"out{suffix}").read_text() == "mine"
    assert str(failure.value) in refusal(ROLLOUT, *toy.flags)


def test_memory_does_not_grow_with_the_run(toy, monkeypatch):
    monkeypatch.setattr("runtime.writers.contents.BLOCK_VALUES", 500)

    def peak(starts, frames):
        start = toy.start[:1].repeat(starts, axis=0)
        # Python keeps 2,000 freed tuples of each size, which would look like growth.
        gc.collect()
        tuples = [(None,) * size for size in range(21) for _ in range(2000)]
        del tuples
        tracemalloc.start()
        runtime.forecast(toy.engine, start, "out.npz", frames, ensemble=2, step=4, overwrite=True)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(1, 4)
    usual = peak(2, 40)
    for larger in (peak(40, 40), peak(2, 800)):
        assert larger - usual < os.path.getsize("out.npz") / 20


def test_python_callers_are_refused_as_the_command_is(toy):
    for data, keywords, cause in [
        (np.ma.masked_greater(toy.start, 2), {}, "masked"),
        (toy.start[..., 1:], {}, "has shape"),
        (toy.start, {"ensemble": 0}, "ensemble must be"),
        (toy.start, {"resume": True, "overwrite": True}, "choose one"),
    ]:
        with pytest.raises(runtime.InputError, match=cause):
            runtime.forecast(toy.engine, data, "out.nc", **keywords)


def test_a_run_from_an_ensembles_mean_keeps_the_names_and_says_that_it_is_not_real(toy):
    assert (
        "itself a forecast" not in succeed(ROLLOUT, *toy.flags, "--ensemble=2", "--output=1.nc").err
    )
    run = succeed(ROLLOUT, *toy.flags, "--input=1.nc", "--fields=ensemble_mean", "--output=2.nc")
    assert "itself a forecast" in run.err
    assert runtime.read("2.nc", toy.engine.spec).channels == ("a", "b")


def test_data_that_was_read_without_the_spec_is_still_checked(toy):
    spec = dataclasses.replace(toy.engine.spec, time_step=1.0)
    engine = toy_rollout.open_engine(write_bare_engine(Path("timed.onnx"), spec))
    labelled(toy.start, names="ba").to_netcdf("turned.nc")
    labelled(toy.start, names="uv").to_netcdf("other.nc")
    labelled(toy.start, time=[0, 0.5, 1]).to_netcdf("fast.nc")
    for name, cause in {"turned": "fields b, a", "other": "fields u, v", "fast": "is 0.5"}.items():
        with pytest.raises(runtime.InputError, match=cause):
            engine.rollout(runtime.read(f"{name}.nc"), 2)
        with pytest.raises(runtime.InputError, match=cause):
            runtime.forecast(engine, runtime.read(f"{name}.nc"), "out.nc", 2)
    for data in (
        runtime.read("other.nc", fields="u,v"),
        runtime.read("fast.nc", ignore_coordinates=True),
        runtime.read("fast.nc").view(time=slice(None, None, 2)),
    ):
        np.testing.assert_array_equal(
            engine.rollout(data, 2).frames, engine.rollout(data[:], 2).frames
        )
