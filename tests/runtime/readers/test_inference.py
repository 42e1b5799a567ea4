"""What the reader infers, what it refuses, and that the remedies in its messages work."""

import json
import os
import re
import resource
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io

from runtime import Engine, InputError, read
from tests.support.commands import refusal, succeed
from tests.support.data_files import dataset, draw, save_well, spec_for
from tests.support.models import random_context
from tests.support.paths import ROOT, SHARED_DATA

xr = pytest.importorskip("xarray")

pytestmark = [
    pytest.mark.usefixtures("in_tmp_path"),
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
]

# Files that others wrote, which are not part of the project.
SHARED = Path(os.environ.get("DRO_SAMPLE_DATA", SHARED_DATA))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"needs the files in {SHARED}")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data(rng):
    return draw(rng, channels=2)


def refused(*arguments, **options):
    with pytest.raises(InputError) as caught:
        read(*arguments, **options)[:]
    return str(caught.value)


def suggested(flag, message):
    return re.findall(rf"--{flag} ([\w,/]+)", message)


def test_five_axes_keep_their_order_whenever_it_fits(rng):
    for shape in [(2, 8, 8, 8, 8), (3, 2, 2, 6, 4), (1, 5, 9, 4, 4), (2, 3, 1, 16, 2)]:
        np.save("a.npy", array := rng.random(shape, np.float32))
        for spec in (None, spec_for(array)):
            np.testing.assert_array_equal(read("a.npy", spec), array)


@pytest.mark.parametrize("frame", [(8, 16, 6), (8, 16, 4), (3, 16, 2), (5, 64, 1), (16, 16, 8)])
def test_numpy_files_keep_their_order_on_a_narrow_grid(frame, rng):
    np.save("a.npy", array := rng.random((2, 7, *frame), np.float32))
    np.savez("a.npz", u=array)
    for found in map(read, ("a.npy", "a.npz")):
        np.testing.assert_array_equal(found, array, strict=True)
        assert suggested("axes", found.notes[0]) == ["trajectory,time,channel,x,y"]


def test_an_unusual_reading_is_told(data):
    np.save("usual.npy", data)
    dataset(data, "uv").to_netcdf("named.nc")
    assert read("usual.npy").notes == read("named.nc").notes == ()
    np.save("a.npy", data.swapaxes(1, 2))
    dataset(data, "uv").rename(trajectory="band").to_netcdf("a.nc")
    for name in ("a.npy", "a.nc"):
        found = read(name, spec_for(data, "uv"))
        np.testing.assert_array_equal(read(name, axes=suggested("axes", found.notes[0])[0]), data)


def test_channels_last_needs_no_engine_when_they_are_few(data):
    np.save("last.npy", np.moveaxis(data, 2, -1))
    np.testing.assert_array_equal(read("last.npy"), data)
    assert suggested("axes", read("last.npy").notes[0]) == ["trajectory,time,x,y,channel"]
    with h5py.File("many.h5", "w") as file:
        file["u"] = np.zeros((2, 7, 16, 16, 6))
    assert suggested("axes", refused("many.h5")) == [
        "trajectory,time,channel,x,y",
        "trajectory,time,x,y,channel",
    ]


def test_two_readings_are_never_guessed_between(rng):
    np.save("cube.npy", cube := rng.random((3, 8, 8, 8), np.float32))
    spec = spec_for(cube[:, :, None])
    message = refused("cube.npy", spec)
    assert "(3, 8, 8, 8)" in message
    first, last = (read("cube.npy", spec, axes) for axes in suggested("axes", message))
    np.testing.assert_array_equal(first[:, :, 0], cube)
    np.testing.assert_array_equal(last[:, :, 0], np.moveaxis(cube, 3, 1))
    np.testing.assert_array_equal(read("cube.npy", axes="NXYT"), last)


def test_coordinates_settle_unnamed_axes(data):
    lengths = {"t": data.shape[1], "x": data.shape[3], "y": data.shape[4]}
    np.savez("bare.npz", u=data[0, :, 0].T)
    np.savez("a.npz", u=data[0, :, 0].T, **{k: np.arange(n) / 2 for k, n in lengths.items()})
    assert "more than one way" in refused("bare.npz")
    np.testing.assert_array_equal(read("a.npz"), data[:1, :, :1])


def test_a_transposed_grid_is_named(data):
    np.save("turned.npy", data.swapaxes(3, 4))
    (axes,) = suggested("axes", refused("turned.npy", spec_for(data)))
    np.testing.assert_array_equal(read("turned.npy", spec_for(data), axes), data)
    assert "regrid" in refused("turned.npy", spec_for(data[..., :5]))


def test_stated_axes_are_checked_and_may_skip_length_one(data):
    np.save("a.npy", data[0, :, None, :, None])
    np.testing.assert_array_equal(read("a.npy", axes="Time, channel, X, Y"), data[:1])
    assert "names 3 axes" in refused("a.npy", axes="time,x,y")
    for axes in ("time,x", "time,x,x,y", "time,depth,x,y"):
        assert "each once" in refused("a.npy", axes=axes)


def test_three_dimensional_grids_are_refused(data):
    dataset(data, "uv").u.rename(trajectory="depth").to_netcdf("deep.nc")
    message = refused("deep.nc", spec_for(data[:, :, :1]))
    assert "must be 2-D" in message
    assert read("deep.nc", axes=suggested("axes", message)[0]).shape[:3] == (1, 7, 5)
    for attrs, cause in (({"units": "hPa"}, "has 5 (u_0,"), ({"positive": "down"}, "must be 2-D")):
        levels = dataset(data, "uv").u.rename(trajectory="p")
        levels.assign_coords(p=("p", np.arange(5), attrs)).to_netcdf("p.nc")
        assert cause in refused("p.nc", spec_for(data[:, :, :1]))
    np.savez("cube.npz", u=np.zeros((2, 7, 8, 8, 8)), z=np.arange(8.0))
    assert "must be 2-D" in refused("cube.npz")


def test_fields_are_matched_by_name_or_named_by_the_user(data):
    dataset(data, "ab").to_netcdf("a.nc")
    named, lone = spec_for(data, "uv"), spec_for(data[:, :, :1], "u")
    assert "2 channels (u, v), but the file has 2 (a, b)" in refused("a.nc", named)
    np.testing.assert_array_equal(read("a.nc", named, fields="B,a"), data[:, :, ::-1])
    assert suggested("fields", refused("a.nc", lone)) == ["a"]
    np.testing.assert_array_equal(read("a.nc", lone, fields=["b"]), data[:, :, 1:])
    assert "no field c on the grid, only a, b" in refused("a.nc", fields="c")
    assert "--fields gives 1" in refused("a.nc", named, fields="a")
    assert "in the order a,b" in read("a.nc", spec_for(data)).notes[0]


def test_channels_of_one_array_can_be_picked(data):
    np.save("a.npy", data)
    np.testing.assert_array_equal(read("a.npy", fields="1,0"), data[:, :, ::-1])
    assert read("a.npy", fields="1").channels is None
    np.savez("two.npz", u=data, v=-data)
    (fields,) = suggested("fields", refused("two.npz", spec_for(data)))
    np.testing.assert_array_equal(read("two.npz", spec_for(data), fields=fields), data)


def test_numbered_arrays_are_not_taken_for_channels(data):
    np.savez("a.npz", *data)
    assert "could be frames, trajectories or channels" in refused("a.npz")
    assert read("a.npz", fields="arr_3,arr_4").shape[:3] == (1, 7, 4)
    np.save("number.npy", 1.0)
    assert "not frames" in refused("number.npy")


def test_static_fields_are_read_only_when_named(data):
    found = dataset(data, "uv").assign(height=(("y", "x"), data[0, 0, 0].T))
    found["u"].attrs["units"] = "m/s"
    found.to_netcdf("a.nc")
    assert (read("a.nc").channels, read("a.nc").units) == (("u", "v"), ("m/s", ""))
    both = read("a.nc", spec_for(data, ["height", "v"]))
    np.testing.assert_array_equal(both[3, 4], [data[0, 0, 0], data[3, 4, 1]])


def test_training_and_test_sets_are_not_mixed(data):
    with h5py.File("a.h5", "w") as file:
        file["train/u"], file["test/u"] = data[:3, :, 0], data[3:, :, 0]
    np.savez("a.npz", train=data, test=data)
    for name in ("a.h5", "a.npz"):
        assert "separate sets" in refused(name)
    np.testing.assert_array_equal(read("a.h5", fields="test"), data[3:, :, :1])


@pytest.mark.parametrize(
    "encoding",
    [
        {"_FillValue": -999.0},
        {"missing_value": 1e20, "_FillValue": None},
        {"dtype": "int16", "scale_factor": 0.125, "_FillValue": 32767},
    ],
)
def test_fill_values_are_named_when_they_are_read(encoding, data, tmp_path):
    data[3, 4, 1, 2, 5] = np.nan
    for seed, kind in enumerate(["scipy", "netcdf4", 2, 3]):
        found = dataset(data, "uv")
        found.v.encoding = dict(encoding)
        path = tmp_path / str(seed)
        found.to_zarr(path, zarr_format=kind) if seed > 1 else found.to_netcdf(path, engine=kind)
        np.testing.assert_array_equal(read(path)[:, 5:], data[:, 5:])
        with pytest.raises(InputError, match=r"trajectory 3, frame 4, field v .* fill .* x=2, y=5"):
            read(path).view(slice(2, None), slice(3, None))[1]


def test_other_unusable_values_are_named(data):
    for value, cause in {
        np.nan: "nan",
        -np.inf: "-inf",
        1e300: "overflows",
        9.969209968386869e36: "fill value",
    }.items():
        array = data.astype(np.float64)
        array[1, 2, 1, 0, 0] = value
        np.save("a.npy", array)
        assert re.search(f"trajectory 1, frame 2, channel 1 .*{cause}", refused("a.npy"))
    np.save("complex.npy", data * 1j)
    scipy.io.savemat("complex.mat", {"u": data * 1j})
    for name in ("complex.npy", "complex.mat"):
        assert "must be real" in refused(name)


def test_uneven_steps_are_refused_and_rounding_is_not(data):
    def save(times):
        dataset(data, "uv").assign_coords(time=times).to_netcdf("a.nc")
        return "a.nc"

    rounded = (1e5 + 0.1 * np.arange(7)).astype(np.float32)
    assert read(save(rounded), spec_for(data, time_step=0.1)).time_step == pytest.approx(0.1, 0.02)
    assert "index 5 to 6" in refused(save(np.append(rounded[:6], rounded[6] + np.float32(0.1))))
    assert read(save(xr.date_range("2000", periods=7, freq="YS"))).time_step == pytest.approx(
        365.3, 1e-3
    )
    assert "29 to 61 days" in refused(save(xr.date_range("2000", periods=8, freq="MS").delete(6)))
    assert read("a.nc", ignore_coordinates=True).time_step is None
    assert "backwards" in refused(save(-np.arange(7.0)))
    assert "does not advance" in refused(save(np.zeros(7)))
    assert read(save(np.arange(7)), spec_for(data, time_step=0.1)).time_step is None  # mere counts
    dataset(data, "uv").assign_coords(x=np.arange(data.shape[3]) ** 2).to_netcdf("b.nc")
    assert "x has uneven steps" in refused("b.nc")


def test_steps_are_compared_with_the_models(data):
    found = dataset(data, "uv", step=6)
    found.time.attrs["units"] = "Hours since 2000-01-01"
    found["x"] = ("x", (358 + found.x.values) % 360, {"units": "degrees_east"})
    found.to_netcdf("a.nc")
    same = spec_for(data, time_step=0.25, time_units="days", spacing=(0.5, 0.25))
    assert read("a.nc", same).view(time=slice(None, None, 2)).time_step == 12
    other = spec_for(data, time_step=6, time_units="days", spacing=(0.5, 1.0))
    message = refused("a.nc", other)
    assert "time step is 6 Hours, and the model's is 6 days" in message
    assert "along y is 0.25, and the model's is 1" in message
    assert len(read("a.nc", other, ignore_coordinates=True).problems) == 2


def test_coordinates_follow_the_data(data):
    found = dataset(data, "uv").rename(y="lat").isel(lat=slice(None, None, -1))
    found.time.attrs.update(units="days since 1-1-1", calendar="360_day", bounds="edges")
    found.assign(edges=(("time", "side"), np.zeros((7, 2)))).to_netcdf("a.nc")
    view = read("a.nc").view(time=slice(2, 4))
    assert view.dimensions == ("time", "x", "lat")
    assert "lat descends" in view.notes[0]
    np.testing.assert_array_equal(view.coordinates["y"].values, found.lat[::-1])
    np.testing.assert_array_equal(view.coordinates["time"].values, found.time[2:4])
    assert view.coordinates["time"].attrs == {"units": "days since 1-1-1", "calendar": "360_day"}


def test_trajectories_that_start_apart_share_elapsed_time(data):
    Path("runs").mkdir()
    for row in range(2):
        times = ("time", 100.0 * row + np.arange(7), {"units": "days since 2000-01-01"})
        dataset(data, "uv").isel(trajectory=row).assign_coords(time=times).to_netcdf(
            f"runs/{row}.nc"
        )
    found = read("runs")
    np.testing.assert_array_equal(found, data[:2])
    time = found.coordinates["time"]
    assert (time.values.tolist(), time.attrs["units"]) == (list(range(7)), "days")


def test_the_files_of_a_folder_must_be_alike(data):
    Path("set/train").mkdir(parents=True)
    assert "such as set/train" in refused("set")
    found = dataset(data, "uv")
    found.to_netcdf("set/a.nc")
    for other, message in [
        (found.isel(time=slice(5)), "b.nc has a frame count of 5"),
        (found.isel(x=slice(5)), "b.nc has a grid of 5×"),
        (found.rename(v="w"), "b.nc has the fields u, w"),
        (found.assign_coords(time=2 * found.time), "uneven steps"),
        (found.assign_coords(x=2 * found.x), "along x in set/b.nc is 1"),
    ]:
        Path("set/b.nc").unlink(missing_ok=True)
        other.to_netcdf("set/b.nc")
        assert message in refused("set")


def test_a_folder_does_not_mix_units_or_turned_grids(rng):
    def save(name, dims, units):
        xr.Dataset({"u": (dims, rng.random((7, 9, 9)), {"units": units})}).to_netcdf(name)

    save("a.nc", ("time", "i", "j"), "K")
    save("b.nc", ("time", "i", "j"), "Pa")
    assert "b.nc: field u is in Pa, and that of a.nc is in K" in refused(".")
    save("b.nc", ("time", "j", "i"), "K")
    assert "b.nc has x and y along j and i" in refused(".")


def test_frames_that_are_named_by_their_times_are_in_order():
    times = [0.0, 5e-05, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 1.25, 10.0]
    for time in times:
        np.save(f"u_t{time}.npy", np.full((9, 9), time))
    np.testing.assert_array_equal(read(".")[0, :, 0, 0, 0], np.float32(times))


def test_a_folder_may_have_more_files_than_can_be_open(data):
    for number in range(300):
        np.save(f"{number}.npy", data[0] + number)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100, limits[1]))
    try:
        np.testing.assert_array_equal(
            read(".")[:, 0, 0, 0, 0], data[0, 0, 0, 0, 0] + np.arange(300)
        )
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_files_that_are_cut_short_are_refused(data, rng):
    np.savez("a.npz", data)
    np.save("a.npy", data)
    scipy.io.savemat("a.mat", {"u": data})
    dataset(data, "uv").to_netcdf("3.nc", engine="scipy")
    dataset(data, "uv").to_netcdf("4.nc")
    for name in ("a.npz", "a.npy", "a.mat", "3.nc", "4.nc"):
        whole = Path(name).read_bytes()
        for length in (len(whole) - 9, *rng.integers(1, len(whole) - 9, 4), 100, 5):
            Path(cut := f"{length}-{name}").write_bytes(whole[:length])
            assert cut in refused(cut)


def test_a_file_can_be_mended_after_a_refusal_or_a_close(data):
    found = dataset(data, "uv")
    found.isel(time=[0, 1, 3]).to_netcdf("a.nc")
    with pytest.raises(InputError) as kept:
        read("a.nc")
    found.to_netcdf("a.nc")
    assert "uneven" in str(kept.value)
    (opened := read("a.nc")).close()
    (-found).to_netcdf("a.nc")
    np.testing.assert_array_equal(opened, -data)


def test_links_to_missing_files_are_refused(data):
    with h5py.File("link.h5", "w") as link, h5py.File("virtual.h5", "w") as virtual:
        link["u"] = h5py.ExternalLink("gone.h5", "u")
        layout = h5py.VirtualLayout(data.shape, data.dtype)
        layout[:] = h5py.VirtualSource("gone.h5", "u", data.shape)
        virtual.create_virtual_dataset("u", layout)
    for name in ("link.h5", "virtual.h5"):
        assert "gone.h5, which is missing" in refused(name)


def test_nothing_is_unpickled():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    traps = np.full((1, 2, 1, 8, 8), Trap())
    np.save("a.npy", traps)
    np.savez("a.npz", frames=traps)
    np.savez("b.npz", frames=np.ones(traps.shape), channel=traps[0, 0, :, 0, 0])
    assert "object values" in refused("a.npy")
    assert "object values" in refused("a.npz")
    assert read("b.npz").channels is None
    assert not Path("unpickled").exists()


def test_the_well_is_checked_against_the_engine(rng):
    save_well("a.hdf5", data := draw(rng, channels=8), rng)
    np.testing.assert_array_equal(read("a.hdf5", fields="velocity,density"), data[:, :, [2, 3, 1]])
    assert "this engine takes a 5×" in refused("a.hdf5", spec_for(data[:, :, :, :5]))


def test_a_rollout_reads_only_the_context_of_a_huge_file(small, small_onnx):
    start = random_context(small.spec, 2)
    shape = (2, 3_000_000, *start.shape[2:])  # 11 GB, of which the disk holds none
    mapped = np.lib.format.open_memmap("a.npy", "w+", np.float32, shape)
    mapped[:, -2:] = start
    mapped.flush()
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("u", shape, np.float32, chunks=(1, *start.shape[1:]))[:, -2:] = start
    engine = Engine(small_onnx, backend="onnxruntime")
    expected = engine.rollout(start, 2, ddim_steps=1).frames
    tracemalloc.start()
    try:
        for name in ("a.npy", "a.h5"):
            frames = engine.rollout(read(name, engine.spec), 2, ddim_steps=1).frames
            np.testing.assert_array_equal(frames, expected)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
        os.remove("a.npy")


def test_libraries_load_only_for_the_files_that_need_them(data):
    np.save("a.npy", data)
    hours = {"units": "hours since 2001-01-01"}
    times = "time", 6.0 * np.arange(data.shape[1]), hours
    dataset(data, "uv").assign_coords(time=times).to_netcdf("a.nc")
    program = """import sys, runtime.rollout
for name in ("a.npy", "a.nc"):
    runtime.read(name)[0]
    libraries = {"h5py", "scipy", "xarray", "zarr", "cftime", "cf_xarray", "pint", "hdf5plugin"}
    print(sorted(libraries & set(sys.modules)))"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert run.stdout.splitlines() == ["[]", "['h5py']"], run.stderr


def test_a_missing_library_names_its_extra(data, monkeypatch):
    dataset(data, "uv").to_zarr("a.zarr")
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert "pip install 'zarr>=3'" in refused("a.zarr")


def test_the_flags_reach_the_rollout(small, small_onnx):
    start = random_context(small.spec, 2)
    flags = [
        "runtime.rollout",
        "--engine",
        small_onnx,
        "--backend=onnxruntime",
        "--frames=2",
        "--ddim-steps=3",
    ]
    np.save("clean.npy", start)
    succeed(*flags, "--input=clean.npy", "--output=expected.npy")
    Path("set").mkdir()
    stored = start.transpose(1, 0, 2, 4, 3)
    np.savez("set/a.npz", b=stored[:, :, 1], c=stored[:, :, 0], a=stored[:, :, 0], t=[1.0, 0.0])
    flags += ["--input=set", "--axes=time,trajectory,y,x", "--fields=a,b"]
    assert "--ignore-coordinates" in refusal(*flags)
    flags += ["--ignore-coordinates"]
    assert "although time runs backwards" in succeed(*flags, "--output=out.npy").err
    np.testing.assert_array_equal(np.load("out.npy"), np.load("expected.npy"))
    assert "also an input" in refusal(*flags, "--output=set/a.npz", "--overwrite")


def test_data_far_outside_the_training_range_is_not_trusted():
    np.save("a.npy", np.full((4, 64, 64), 300.0))
    flags = ["--input=a.npy", "--frames=1", "--backend=onnxruntime", "--json"]
    run = succeed("runtime.rollout", *flags)
    assert "far outside the training data" in run.err
    assert json.loads(run.out)["trusted_fraction"] == 0


@needs_shared
def test_files_that_others_wrote():
    climate = read(SHARED / "A1B_north_america.nc")
    with xr.open_dataset(SHARED / "A1B_north_america.nc") as file:
        np.testing.assert_array_equal(climate[0, :, 0], file.air_temperature.values.swapaxes(1, 2))
    assert (climate.time_step, climate.time_units) == (360 * 24, "hours")
    assert (climate.channels, climate.units) == (("air_temperature",), ("K",))
    assert climate.spacing == (1.875, 1.25)

    well = read(SHARED / "well_dummy.hdf5")
    with h5py.File(SHARED / "well_dummy.hdf5") as file:
        np.testing.assert_array_equal(well[:, 9, 0], file["t0_fields/constant_field"])
        np.testing.assert_array_equal(well[:, :, 2], file["t1_fields/field"][..., 1])
    assert (well.channels, well.periodic) == (
        ("constant_field", "field_x", "field_y"),
        (True, True),
    )

    path = SHARED / "apebench_aniso_diff.npy"
    np.testing.assert_array_equal(read(path), np.load(path))
    message = refused(SHARED / "ostia_monthly.nc")
    assert all(cause in message for cause in ("fill value", "land"))
    assert read(SHARED / "ostia_monthly.nc").meaning.months == 1

    winds = read(SHARED / "era5_levels.nc")
    assert winds.channels == ("u_825", "u_850", "v_825", "v_850")
    with xr.open_dataset(SHARED / "era5_levels.nc") as file:
        expected = file.v.sel(level=825).sortby("latitude").values.swapaxes(1, 2)
    np.testing.assert_array_equal(winds[0, :, 2], expected.astype(np.float32))
    assert read(SHARED / "cmip_per_variable").channels == ("tas", "uas", "vas")
    storm = read(SHARED / "wrf_mercator.nc")
    assert {"T2", "T_13"} <= set(storm.channels) and "another grid" in storm.left_out["U"]
    with xr.open_dataset(SHARED / "wrf_mercator.nc") as file:  # its nest follows a hurricane
        latitudes = storm.view(time=slice(3)).grid_coordinates()["XLAT"].values
        np.testing.assert_array_equal(latitudes, file.XLAT[2].T)
