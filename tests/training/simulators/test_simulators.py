"""Each simulator against a closed form, a conservation law or its own refinement."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from scipy import integrate, optimize, signal

from tests.support.paths import SHARED_DATA
from training.simulate import SIMULATORS, one_by_one, simulate, stream
from training.simulators import (
    anisotropic_diffusion,
    cahn_hilliard,
    euler,
    gray_scott,
    turbulent_layer,
)

APEBENCH = SHARED_DATA / "apebench_aniso_diff.npy"


def test_cahn_hilliard_grows_a_small_wave_at_the_linear_rate():
    k = 2 * np.pi * 3 / (32 * cahn_hilliard.SPACING)
    wave = 1e-6 * np.cos(k * cahn_hilliard.SPACING * np.arange(32))[:, None] * np.ones(8)
    rate = 2 * k**2 - 0.5 * k**4  # -M k² (f''(1/2) + κ k²), with f''(1/2) = -W
    np.testing.assert_allclose(
        cahn_hilliard.evolve(0.5 + wave, 1.0) - 0.5, wave * np.exp(rate), atol=2e-8
    )


def test_cahn_hilliard_conserves_mass_and_converges_at_second_order():
    c = cahn_hilliard.evolve(0.45 + 0.1 * np.random.default_rng(0).standard_normal((24, 32)), 2.0)
    exact, coarse, fine = (cahn_hilliard.evolve(c, 2.0, step) for step in (0.003125, 0.025, 0.0125))
    assert coarse.mean() == pytest.approx(c.mean(), abs=1e-12)
    assert np.linalg.norm(coarse - exact) / np.linalg.norm(exact) < 5e-4
    assert 3 < np.linalg.norm(coarse - exact) / np.linalg.norm(fine - exact) < 5


@pytest.mark.parametrize("pde", SIMULATORS)
def test_a_simulated_trajectory_depends_on_its_seed_and_index_alone(pde):
    three, two, other = (simulate(pde, n, seed, 2, (8, 12)) for n, seed in [(3, 0), (2, 0), (2, 1)])
    channels = {"gray-scott": 2, "turbulent-layer": 4}.get(pde, 1)
    assert (three.shape, three.dtype) == ((3, 2, channels, 8, 12), np.float32)
    np.testing.assert_array_equal(three[:2], two)
    assert len({t.tobytes() for t in (*three, *other)}) == 5


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_the_command_writes_the_trajectories_on_the_simulators_own_grid(tmp_path, suffix):
    output = tmp_path / f"layer{suffix}"
    flags = ["--output", output, "--trajectories", "3", "--frames", "2", "--seed", "5"]
    subprocess.run(
        [sys.executable, "-m", "training.simulate", "turbulent-layer", *flags], check=True
    )
    written = np.load(output) if suffix == ".npy" else dict(np.load(output))["frames"]
    assert written.shape == (3, 2, 4, 32, 64)
    np.testing.assert_array_equal(written, simulate("turbulent-layer", 3, 5, 2), strict=True)


def test_streaming_holds_few_trajectories_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.backends.default_threads", lambda: 2)
    tracemalloc.start()
    stream(tmp_path / "a.npy", one_by_one("anisotropic-diffusion", 150, 0, 4, None), 150)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.load(tmp_path / "a.npy").nbytes / 3


def test_an_interrupted_stream_leaves_the_old_file_and_no_other(tmp_path):
    def interrupted():
        yield np.zeros((2, 1, 4, 4), np.float32)
        raise KeyboardInterrupt

    output = tmp_path / "a.npy"
    output.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        stream(output, interrupted(), 2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_anisotropic_diffusion_damps_an_oblique_wave_at_its_rate():
    x, y = np.arange(16)[:, None] / 16, np.arange(24) / 24
    wave = np.sin(2 * np.pi * (2 * x - 3 * y))
    rate = 4 * np.pi**2 * (4e-3 - 6e-3 + 18e-3)
    np.testing.assert_allclose(
        anisotropic_diffusion.evolve(wave, 0.7), wave * np.exp(-0.7 * rate), atol=1e-12
    )


@pytest.mark.skipif(not APEBENCH.exists(), reason="needs a trajectory that APEBench wrote")
def test_anisotropic_diffusion_matches_apebench():
    theirs = np.load(APEBENCH)[0, :, 0]
    for frame in (1, 100):
        np.testing.assert_allclose(
            anisotropic_diffusion.evolve(theirs[0], 0.1 * frame), theirs[frame], atol=2e-6
        )
    ours = anisotropic_diffusion.random_start(np.random.default_rng(0), (64, 64))
    assert np.abs(ours).max() == pytest.approx(np.abs(theirs[0]).max())
    np.testing.assert_array_equal(*(np.abs(np.fft.rfft2(u)) > 1e-3 for u in (ours, theirs[0])))


def test_gray_scott_follows_its_reaction_where_nothing_diffuses():
    feed, kill = gray_scott.RATES[2]

    def rates(time, u):
        converted = u[0] * u[1] ** 2
        return feed * (1 - u[0]) - converted, converted - (feed + kill) * u[1]

    exact = integrate.solve_ivp(rates, (0, 30), (0.5, 0.3), rtol=1e-10, atol=1e-12).y[:, -1]
    uniform = np.reshape([0.5, 0.3], (2, 1, 1)) * np.ones((4, 6))
    np.testing.assert_allclose(
        gray_scott.evolve(uniform, feed, kill, 30)[:, 1, 2], exact, atol=2e-4
    )


def test_gray_scott_converges_in_time_and_in_space():
    start = gray_scott.random_start(np.random.default_rng(2), (128, 128)).astype(float)

    def solve(cells, time_step):
        u = signal.resample(signal.resample(start, cells, axis=1), cells, axis=2)
        u = gray_scott.evolve(u, *gray_scott.RATES[2], 100, time_step)
        return u[:, :: cells // 64, :: cells // 64]

    ours, shorter, shortest = (solve(128, gray_scott.TIME_STEP / n) for n in (1, 2, 8))
    finer, coarser = (solve(cells, gray_scott.TIME_STEP) for cells in (256, 64))
    norm = np.linalg.norm
    assert ours[1].std() > 0.03
    assert 12 < norm(ours - shortest) / norm(shorter - shortest) < 20
    # The grid limits the accuracy, and is far better than the one that is stored.
    assert norm(ours - shortest) < norm(ours - finer) < 0.1 * norm(coarser - finer)


def test_gray_scott_loses_little_in_single_precision():
    start = gray_scott.random_start(np.random.default_rng(0), (128, 128))
    single, double = (
        gray_scott.evolve(u, *gray_scott.RATES[2], 100) for u in (start, start.astype(float))
    )
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(single, double, atol=1e-4)


@pytest.mark.parametrize("rates", gray_scott.RATES)
@pytest.mark.parametrize("seed", [1, 2], ids=["noise", "bumps"])
def test_gray_scott_patterns_outlive_their_start(rates, seed):
    start = gray_scott.random_start(np.random.default_rng(seed), (128, 128))
    assert np.ptp(gray_scott.evolve(start, *rates, 400)[1]) > 0.2


def test_euler_conserves_mass_energy_and_momentum_when_periodic():
    gas = np.random.default_rng(0).uniform((0.5, 0.5, -1, -1), (2, 2, 1, 1), (12, 20, 4)).T
    after = euler.advance(gas, (0.05, 0.08), 0.3)
    assert np.abs(after - gas).mean() > 0.2
    np.testing.assert_allclose(*(euler.conserved(g).sum((1, 2)) for g in (after, gas)), atol=1e-10)


def exact_shock_tube(speed):
    """Density, pressure and velocity of Sod's problem, at position over time."""
    g = euler.GAMMA

    def behind_shock(p):
        return (p - 0.1) * np.sqrt(2 / (0.125 * ((g + 1) * p + (g - 1) * 0.1)))

    def behind_fan(p):
        return 2 * np.sqrt(g) / (g - 1) * (1 - p ** ((g - 1) / (2 * g)))

    middle = optimize.brentq(lambda p: behind_shock(p) - behind_fan(p), 0.1, 1)
    contact = behind_shock(middle)
    shock = (middle - 0.1) / (0.125 * contact)
    u = np.clip(2 / (g + 1) * (np.sqrt(g) + speed), 0, contact)
    density = (1 - (g - 1) / 2 * u / np.sqrt(g)) ** (2 / (g - 1))
    shocked = [[0.125 * shock / (shock - contact)], [middle], [contact]]
    right = np.where(speed < shock, shocked, [[0.125], [0.1], [0]])
    return np.where(speed < contact, [density, density**g, u], right)


# In the wind all flow is supersonic.
@pytest.mark.parametrize(("time", "wind"), [(0.2, 0), (0.1, 2), (0.1, -2)])
def test_euler_solves_sods_shock_tube(time, wind):
    y = (np.arange(400) + 0.5) / 400 - 0.5
    sides = np.array([(1, 1, 0, wind), (0.125, 0.1, 0, wind)])
    gas = sides[(y > 0).astype(int)].T[:, None]
    density, pressure, _, vy = euler.advance(gas, (1, 1 / 400), time, sides)[:, 0]
    error = np.abs([density, pressure, vy - wind] - exact_shock_tube(y / time - wind))
    assert error.mean(axis=1).max() < 4e-3


def test_sound_leaves_through_the_open_boundaries():
    still = np.array([1.0, 1, 0, 0])
    pulse = 0.01 * np.exp(-(np.linspace(-5, 5, 64) ** 2))
    gas = still[:, None, None] + np.multiply.outer([1, euler.GAMMA, 0, 0], pulse[None])
    opened, periodic = (
        euler.advance(gas, (1, 1 / 64), 1, outside) - still[:, None, None]
        for outside in (np.array([still, still]), None)
    )
    assert np.abs(opened).max() < 0.01 * np.abs(periodic).max()


def test_euler_carries_a_vortex_at_second_order():
    def vortex(cells, time):
        """Isentropic, and steady but for a wind of (1, -0.5)."""
        axis = (np.arange(cells) + 0.5) * 12 / cells - 6
        x, y = np.meshgrid(axis - time, axis + 0.5 * time, indexing="ij")
        spin = 0.5 * np.exp((1 - x**2 - y**2) / 2)
        temperature = 1 - (euler.GAMMA - 1) / (2 * euler.GAMMA) * spin**2
        density = temperature ** (1 / (euler.GAMMA - 1))
        return np.array([density, density * temperature, 1 - spin * y, spin * x - 0.5])

    coarse, fine = (
        np.abs(euler.advance(vortex(n, 0), (12 / n, 12 / n), 1) - vortex(n, 1)).mean()
        for n in (48, 96)
    )
    assert 3.5 < coarse / fine < 5.5


@pytest.mark.parametrize("seed", range(3))
def test_euler_stays_positive_among_vacuums_and_strong_shocks(seed):
    gas = np.random.default_rng(seed).uniform(-5, 5, (4, 12, 16)).astype(np.float32)
    gas[:2] = np.exp(gas[:2])
    after = euler.advance(gas, (1, 1), 1)
    assert after.dtype == np.float32
    assert np.isfinite(after).all()
    assert after[:2].min() > 0


def test_cooling_follows_its_law_and_peaks_between_the_phases():
    coldest, hottest = turbulent_layer.COLDEST, turbulent_layer.HOTTEST
    temperature = np.array([0.005, coldest, 0.02, np.sqrt(coldest * hottest), 0.3, hottest, 1])
    gas = np.array([1 / temperature, *np.ones((3, 7))])

    def law(time, temperature):
        s = np.minimum(np.log(temperature / coldest) / np.log(hottest / coldest), 1)
        return -4 * s * (1 - s) * temperature / 0.7

    exact = integrate.solve_ivp(law, (0, 2), temperature, rtol=1e-10, atol=1e-12).y[:, -1]
    cooled = turbulent_layer.cool(gas, 2, 0.7)
    np.testing.assert_allclose(cooled[1] / cooled[0], exact, rtol=1e-7)
    np.testing.assert_array_equal(cooled[[0, 2, 3]], gas[[0, 2, 3]])
    rate = -np.log(turbulent_layer.cool(gas, 1e-6, 0.7)[1]) / 1e-6
    assert (rate.argmax(), rate.max()) == (3, pytest.approx(1 / 0.7))


def test_uniform_gas_cools_through_the_solver_as_in_closed_form():
    gas = np.reshape([10.0, 1, 0.3, -0.2], (4, 1, 1)) * np.ones((4, 6))
    after = euler.advance(gas, (0.1, 0.1), 1, None, lambda g, t: turbulent_layer.cool(g, t, 0.5))
    np.testing.assert_allclose(after, turbulent_layer.cool(gas, 1, 0.5), rtol=1e-12)


def test_the_turbulent_layer_rolls_up_a_little_each_frame():
    frames = simulate("turbulent-layer", 1, 0, frames=50)[0]
    assert frames[:, :2].min() > 100 * euler.FLOOR
    cold_height = (frames[:, 0] > 10).sum(axis=-1)  # (time, x), in cells
    assert np.ptp(cold_height[0]) == 0
    assert np.ptp(cold_height[-1]) > 6
    norm = np.linalg.norm
    assert norm(frames[-1] - frames[-2]) < 0.3 * norm(frames[-1] - frames[6])
