"""Builds the examples, the wrappers' tests and the C benchmark against the installed package."""

import dataclasses
import json
import re
import shutil
import subprocess
import tomllib

import numpy as np
import pytest

from export import onnx_engine
from export.calibration.trust import smallest_sizes
from runtime import Engine, _core
from runtime.scores import metrics
from tests.support import c_library
from tests.support.commands import succeed
from tests.support.denoisers import lenient
from tests.support.models import SMALL, random_checkpoint, random_context
from tests.support.paths import ROOT
from training.simulators import cahn_hilliard

NVCC = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
WARNINGS = "-Wall -Wextra -Werror"
FLAGS = {
    "C": f"-std=c99 {WARNINGS}",
    "CXX": f"-Wpedantic {WARNINGS}",
    "Fortran": f"-std=f2018 -O1 {WARNINGS}",
    "CUDA": "-Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Werror",
}
MIXTURE = SMALL | {"grid": (16, 32), "channels": 1, "depth": 1}
GIVEN, FRAMES = 3, 12
# The library and Python may have different builds of ONNX Runtime. The frames are of order 1.
ROUNDING = {"rtol": 0, "atol": 2e-5}

pytestmark = c_library.needs_library


def run(*command, status=0):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def python_rollout(path, context, frames, **settings):
    engine = Engine(path, backend="onnxruntime", threads=1)
    return engine.rollout(context[None].astype(np.float32), frames, **settings)


def write_engine(path, fields, trusted_windows=None, **spec):
    """Calibrated, if at all, for steps of F that are trusted for about so many windows."""
    checkpoint = random_checkpoint(**fields)
    checkpoint.spec = dataclasses.replace(checkpoint.spec, **spec)
    path.write_bytes(onnx_engine.build(checkpoint))
    if trusted_windows is not None:
        context = random_context(checkpoint.spec)[0]
        result = python_rollout(path, context, checkpoint.spec.future)
        window = (result.gathered / smallest_sizes(result.frames, checkpoint.spec)).max()
        gain, channels = 0.5 / (float(window) * (trusted_windows + 0.4)), len(context[0])
        fit = lenient(_core.DEFAULT_DDIM_STEPS, 1e3, 0.5, gain, channels=channels)
        write_engine(path, fields, calibrations=(fit,), **spec)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def engine(folder):
    return write_engine(folder / "small.onnx", SMALL, trusted_windows=1)


@pytest.fixture(scope="module")
def mixture_engine(folder):
    return write_engine(folder / "mixture.onnx", MIXTURE, trusted_windows=1)


@pytest.fixture(scope="module")
def build(folder, mixture_engine):
    def build(project):
        target = folder / project
        options = [f"-DCMAKE_{language}_FLAGS={flags}" for language, flags in FLAGS.items()]
        options += [f"-DCMAKE_PREFIX_PATH={c_library.installed()}", f"-DCMAKE_CUDA_COMPILER={NVCC}"]
        if not target.exists():
            run("cmake", "-S", ROOT / project, "-B", target, f"-DENGINE={mixture_engine}", *options)
        run("cmake", "--build", target)
        return target

    return build


@pytest.fixture(scope="module")
def program(build):
    return build("examples/cpp") / "cahn_hilliard"


def quench(program, engine, folder, *options):
    """What the Cahn-Hilliard example prints, and the arrays (time, x, y) that it writes."""
    text = run(program, engine, "--given", GIVEN, "--frames", FRAMES, "--output", folder, *options)
    shape = (-1, *MIXTURE["grid"])
    return text, {path.stem: np.fromfile(path).reshape(shape) for path in folder.glob("*.f64")}


def makers(text):
    return re.search(r"^[Ds]+$", text, re.MULTILINE)[0]


@pytest.mark.parametrize("language", ["cpp", "fortran"])
def test_an_examples_ctest_passes(build, language):
    report = run("ctest", "--test-dir", build(f"examples/{language}"), "--output-on-failure")
    assert "Passed" in report
    assert "Skipped" not in report


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
def test_the_cuda_example_builds_and_runs_or_says_why_not(build):
    report = run("ctest", "--test-dir", build("examples/cuda"), "--verbose")
    if _core.has_gpu():
        assert "Passed" in report
    else:
        assert "Skipped" in report
        assert "this example needs an NVIDIA GPU" in report


@pytest.mark.parametrize("language", ["cpp", "fortran"])
def test_an_examples_frames_are_pythons(build, engine, tmp_path, language):
    text = run(build(f"examples/{language}") / "rollout", engine, tmp_path / "frames")
    values = np.fromfile(tmp_path / "frames", np.float32)
    if language == "fortran":
        frames = values.reshape((*SMALL["grid"], SMALL["channels"], -1), order="F")
        frames = frames.transpose(3, 2, 0, 1)
    else:
        frames = values.reshape(-1, SMALL["channels"], *SMALL["grid"])
    context, predicted = np.split(frames, [SMALL["context"]])
    expected = python_rollout(engine, context, 8, seed=7)
    np.testing.assert_allclose(predicted, expected.frames[0], **ROUNDING)
    columns = [expected.uncertainty[0], expected.step[0], expected.trusted[0]]
    np.testing.assert_allclose(np.loadtxt(text.splitlines()[1:]).T, columns, rtol=1e-4)


@pytest.mark.parametrize("language", ["cpp", "fortran"])
def test_an_example_names_a_missing_engine(build, language):
    assert "none.onnx" in run(build(f"examples/{language}") / "rollout", "none.onnx", status=1)


@pytest.mark.parametrize("language", ["cpp", "fortran"])
def test_a_wrapper(build, engine, tmp_path, language):
    """The programs get a context and the 7 frames that follow it, of which 3 are trusted."""
    context = random_context(Engine(engine, backend="onnxruntime").spec)[0]
    result = python_rollout(engine, context, 7, samples=3, seed=5_000_000_000, ids=[4])
    assert result.trusted.sum() == 3
    np.concatenate([context, result.frames[0]]).tofile(tmp_path / "frames")
    printed = run(build("tests/csrc/wrappers") / language, engine, tmp_path / "frames")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert printed == project["version"] + "\n"


def test_the_fortran_wrapper_takes_a_field_with_no_channel_axis(build, mixture_engine):
    run(build("tests/csrc/wrappers") / "field", mixture_engine)


def test_the_solver_is_the_one_that_made_the_training_data(program, mixture_engine, tmp_path):
    _, runs = quench(program, mixture_engine, tmp_path)
    mixture, solved = runs["mixture"][0], runs["solver"]
    assert 0.39 < mixture.mean() < 0.61
    assert mixture.std() == pytest.approx(0.1, rel=0.1)
    expected = [cahn_hilliard.evolve(mixture, cahn_hilliard.FIRST_FRAME_TIME)]
    for _ in solved[1:]:
        expected.append(cahn_hilliard.evolve(expected[-1], cahn_hilliard.FRAME_TIME))
    np.testing.assert_allclose(solved, expected, rtol=0, atol=1e-10)
    finer = cahn_hilliard.evolve(solved[GIVEN - 1], FRAMES, cahn_hilliard.TIME_STEP / 4)
    np.testing.assert_allclose(runs["reference"][-1], finer, rtol=0, atol=1e-10)


def test_the_printed_errors_are_those_of_the_frames(program, mixture_engine, tmp_path):
    text, runs = quench(program, mixture_engine, tmp_path)
    predicted = {name: frames[None, GIVEN:, None] for name, frames in runs.items()}
    for name in ("solver", "surrogate", "hybrid"):
        printed = float(re.search(rf"^{name} +(\S+) +[\d.]+$", text, re.MULTILINE)[1])
        error = metrics.relative_l2(predicted[name], predicted["reference"])[0]
        assert printed == pytest.approx(error, rel=0.01)


def test_the_hybrid_hands_over_and_takes_back(program, mixture_engine, tmp_path):
    text, runs = quench(program, mixture_engine, tmp_path, "--seed", 3)
    assert makers(text) == "DDDssDDDssDD"
    hybrid = runs["hybrid"]
    alone = python_rollout(mixture_engine, hybrid[:GIVEN, None], FRAMES, seed=3).frames[0, :, 0]
    np.testing.assert_allclose(runs["surrogate"][GIVEN:], alone, **ROUNDING)
    np.testing.assert_allclose(hybrid[GIVEN : GIVEN + 2], alone[:2], **ROUNDING)
    mended = alone[2] - alone[2].mean() + hybrid[0].mean()
    np.testing.assert_allclose(hybrid[GIVEN + 2], mended, **ROUNDING)
    for t, maker in enumerate(makers(text), GIVEN):
        solved = cahn_hilliard.evolve(hybrid[t - 1], cahn_hilliard.FRAME_TIME)
        assert np.allclose(hybrid[t], solved, rtol=0, atol=1e-10) == (maker == "s")


def test_a_hybrid_that_never_trusts_is_the_solver(program, tmp_path):
    engine = write_engine(tmp_path / "dit.onnx", MIXTURE, trusted_windows=0)
    text, runs = quench(program, engine, tmp_path)
    assert makers(text) == "s" * FRAMES
    np.testing.assert_allclose(runs["hybrid"], runs["solver"], rtol=0, atol=1e-10)


def test_there_is_no_hybrid_without_a_calibration(program, mixture_engine, tmp_path):
    text, runs = quench(program, mixture_engine, tmp_path, "--ddim-steps", 2)
    assert "not calibrated for 2 DDIM steps" in text
    assert set(runs) == {"mixture", "reference", "solver", "surrogate"}


@pytest.mark.parametrize(
    ("fields", "spec", "reason"),
    [
        ({"channels": 2}, {}, "2 channels"),
        ({"grid": (16, 12)}, {}, "powers of two"),
        ({}, {"mean": (0.0,)}, "mean"),
    ],
)
def test_an_engine_that_does_not_fit_is_refused(program, tmp_path, fields, spec, reason):
    engine = write_engine(tmp_path / "dit.onnx", MIXTURE | fields, **spec)
    assert re.search(f"does not fit.*{reason}", run(program, engine, status=1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--frames", "0"], "--frames takes"),
        (["--seed", "1x"], "--seed takes"),
        (["--frames"], "usage"),
        (["--tau", "1"], "usage"),
        (["--output", "no/such/folder"], "cannot write"),
    ],
)
def test_bad_options_are_refused(program, mixture_engine, options, words):
    assert words in run(program, mixture_engine, *options, status=1)


def test_the_c_host_takes_part_in_the_benchmark(build, engine):
    fields = "{engine} {device} {threads} {trajectories} {frames} {seconds}"
    result = succeed(
        "benchmarks.rollout",
        *("--engine", engine, "--contenders", "dit.onnx-onnxruntime", "--no-studies", "--json"),
        *("--trajectories", 1, "--threads", 1, "--seconds", 0.05),
        *("--external", f"c={build('benchmarks/c_host') / 'c_host'} {fields}"),
    )
    rows = {row["contender"]: row for row in json.loads(result.out)["rows"]}
    assert rows["c"].get("rollouts", 0) >= 2, rows["c"]
