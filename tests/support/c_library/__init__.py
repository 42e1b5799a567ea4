"""Builds and runs forecast.c against the C library that is installed at DRO_PREFIX."""

import os
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

SOURCE = Path(__file__).with_name("forecast.c")
CPU = -1
INFO = np.dtype(
    [(name, "f4") for name in ("uncertainty", "gathered", "error_estimate")]
    + [(name, "i4") for name in ("step", "trusted")]
)

needs_library = pytest.mark.skipif(
    not os.environ.get("DRO_PREFIX"), reason="DRO_PREFIX does not name the installed C library"
)


def installed():
    return Path(os.environ["DRO_PREFIX"]).resolve()


def output_of(*command, **environment):
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def library_folder(prefix):
    return next(prefix.rglob("libdiffusion_rollout.a")).parent


def pkg_config(prefix, *options):
    folder = library_folder(prefix) / "pkgconfig"
    return shlex.split(
        output_of("pkg-config", *options, "diffusion_rollout", PKG_CONFIG_PATH=str(folder))
    )


def compile_host(folder, *flags):
    host = folder / "forecast"
    output_of("cc", "-std=c99", "-Wall", "-Wextra", "-Werror", SOURCE, "-o", host, *flags)
    return host


def shared_host(prefix, folder):
    flags = pkg_config(prefix, "--cflags", "--libs")
    return compile_host(folder, *flags, f"-Wl,-rpath,{library_folder(prefix)}")


def static_host(prefix, folder, *libraries):
    """`libraries` come ahead of those that pkg-config names."""
    flags = pkg_config(prefix, "--static", "--cflags", "--libs")
    flags.remove("-ldiffusion_rollout")
    archive = library_folder(prefix) / "libdiffusion_rollout.a"
    return compile_host(folder, archive, "-Wl,--as-needed", *libraries, *flags)


def run(
    host,
    engine,
    context,
    frames=1,
    device=CPU,
    threads=1,
    samples=2,
    seed=0,
    id=0,
    ddim_steps=3,
    **env,
):
    """With no help in finding libraries unless `env` gives it."""
    inherited = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    arguments = map(str, (engine, device, threads, samples, ddim_steps, seed, id, frames))
    return subprocess.run(
        [host, *arguments], input=context.tobytes(), env=inherited | env, capture_output=True
    )


def forecast(host, engine, context, frames, **options):
    """One trajectory, with the names and shapes of Python's result."""
    done = run(host, engine, context, frames, **options)
    assert (done.returncode, done.stderr) == (0, b"")
    values = np.frombuffer(done.stdout[: -frames * INFO.itemsize], np.float32)
    info = np.frombuffer(done.stdout[-frames * INFO.itemsize :], INFO)
    columns = {name: info[name][None] for name in INFO.names}
    return SimpleNamespace(frames=values.reshape(1, frames, *context.shape[-3:]), **columns)


def refusal(host, engine, **options):
    done = run(host, engine, np.empty(0), **options)
    assert done.returncode > 0
    return done.stderr.decode()
