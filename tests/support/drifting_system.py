"""Fields that decay and drift at a known rate, and a toy engine that has learnt that rate well."""

import dataclasses
import math

import numpy as np

from export.calibrate import fit_trust
from runtime import Calibration, Spec
from runtime.scores.scoring import Task
from tests.support.denoisers import function_engine, write_bare_engine

GRID, GIVEN, FRAMES, TOLERANCE = (12, 12), 4, 20, 0.1
SPEC = Spec(GRID, ("p", "u"), GIVEN, 4, mean=(0.0, 0.0), std=(1.0, 1.0), ddim_steps=1)


def advanced(fields, time):
    spectrum, kx = np.fft.fft2(fields), np.fft.fftfreq(GRID[0])[:, None]
    return np.fft.ifft2(spectrum * np.exp(-time * (0.02 + 1.5j * kx))).real


def data(count=16, seed=0, rate=1.0, spec=SPEC):
    waves = np.fft.fft2(np.random.default_rng(seed).standard_normal((count, 2, *GRID)))
    low = np.hypot(*np.ix_(*map(np.fft.fftfreq, GRID))) < 0.3
    start = 2 * np.fft.ifft2(waves * low).real
    frames = np.stack([advanced(start, rate * t) for t in range(2 * (GIVEN + FRAMES))], axis=1)
    mean, std = (np.reshape(values, (2, 1, 1)) for values in (spec.mean, spec.std))
    return (frames * std + mean).astype(np.float32)


def engine(folder, spec=SPEC, noise=(0.004, 0.016), **fields):
    """Its second field is the less accurate."""

    def network(context, x, level):
        leads = range(1, x.shape[1] + 1)
        clean = np.stack([advanced(context[:, -1], lead) for lead in leads], axis=1)
        size = np.reshape(noise, (2, 1, 1)) * np.reshape(leads, (-1, 1, 1, 1)) ** 0.5
        return -(clean + size * x) / math.sin(float(level) * math.pi / 2)

    path = write_bare_engine(folder / "drifting.onnx", dataclasses.replace(spec, **fields))
    return function_engine(path, network)


def calibrated(folder, spec=SPEC, **options):
    task = Task.of(data(spec=spec), spec.context, 2 * FRAMES)
    rule = Calibration(1, tau=1e3)
    fit = fit_trust(engine(folder, spec, **options), task, rule, TOLERANCE, 0, lambda _: None)
    return engine(folder, spec, calibrations=(fit,), **options)
