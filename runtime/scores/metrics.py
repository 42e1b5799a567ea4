"""Scores of predicted against true frames, both (trajectory, time, channel, x, y)."""

import numpy as np

from runtime.engine.spec import Spec

TINY = np.finfo(np.float64).tiny ** 0.25
FLAT_VARIANCE = 1e-7  # The Well's, in physical units
# As a share of the truth's peak: a thousandth in amplitude, which is what fp16 resolves.
SPECTRUM_FLOOR = 1e-6


def frame_norms(frames: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ntcxy,ntcxy->nt", frames, frames, dtype=np.float64))


def relative_l2(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Eq. 7 for each trajectory. It pools the fields, so the largest in its units decides."""
    error, size = (np.linalg.norm(frame_norms(a), axis=1) for a in (predicted - true, true))
    return error / np.maximum(size, TINY)


def frame_errors(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Eq. 7 for each frame."""
    return frame_norms(predicted - true) / np.maximum(frame_norms(true), TINY)


def field_norms(frames: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ntcxy,ntcxy->ntc", frames, frames, dtype=np.float64))


def field_sizes(frames: np.ndarray, spec: Spec) -> np.ndarray:
    """(trajectory, time, channel): each field's L2 norm, measured from `spec.origins`."""
    origins = np.where(np.isin(range(len(spec.channels)), spec.varying), spec.origins, 0)
    return field_norms(frames - origins[:, None, None])


def field_errors(predicted: np.ndarray, true: np.ndarray, spec: Spec) -> np.ndarray:
    """(trajectory, time, channel): the relative L2 errors that the tolerance is for."""
    return field_norms(predicted - true) / np.maximum(field_sizes(true, spec), TINY)


def field_l2(predicted: np.ndarray, true: np.ndarray, spec: Spec) -> np.ndarray:
    """(trajectory, channel): each field's own relative L2 error over all the frames."""
    norms = field_norms(predicted - true), field_sizes(true, spec)
    error, size = (np.linalg.norm(values, axis=1) for values in norms)
    return error / np.maximum(size, TINY)


def pearson(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Along the last axis. It is 0 where either side is flat."""
    a, b = (v - v.mean(axis=-1, keepdims=True, dtype=np.float64) for v in (a, b))
    sizes = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return np.vecdot(a, b) / np.maximum(sizes, TINY)


def correlations(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Eq. 8, r(t), for each frame."""
    pairs = zip(predicted, true, strict=True)
    return np.array([pearson(p.reshape(len(p), -1), t.reshape(len(t), -1)) for p, t in pairs])


def time_above(r: np.ndarray, threshold: float = 0.9) -> np.ndarray:
    """Eq. 9: how far into each trajectory the last frame with r(t) over the threshold lies."""
    frames = r.shape[1]
    return np.max((r >= threshold) * np.arange(1, frames + 1), axis=1) / frames


def vrmse(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The Well's variance-scaled RMSE of each field, averaged over each trajectory."""
    scores = []
    for p, t in zip(predicted, true, strict=True):
        square_error = np.square(p - t, dtype=np.float64).mean(axis=(2, 3))
        variance = t.var(axis=(2, 3), ddof=1, dtype=np.float64)
        scores.append(np.sqrt(square_error / (variance + FLAT_VARIANCE)).mean())
    return np.array(scores)


def shells(grid: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The shell of each wave of a flattened FFT, and the sizes of the shells that count.

    Shell k holds the waves with about k periods along the grid's shorter side. The first is the
    field's mean, and the last to count is the shortest wave that fits along both axes.
    """
    shell = np.rint(min(grid) * np.hypot(*np.ix_(*map(np.fft.fftfreq, grid)))).astype(int).ravel()
    return shell, np.bincount(shell)[: min(grid) // 2 + 1]


def spectra(frames: np.ndarray) -> np.ndarray:
    """(time, channel, shell): one trajectory's mean energy in each shell of wavenumbers."""
    shell, sizes = shells(frames.shape[-2:])
    energies = (np.abs(np.fft.fft2(frame.astype(np.float64))) ** 2 for frame in frames)
    totals = np.array([[np.bincount(shell, field.ravel()) for field in e] for e in energies])
    return totals[..., : len(sizes)] / sizes


def spectrum_distance(predicted: np.ndarray, true: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The mean absolute log10 ratio of the spectra of each trajectory's frames, without shell 0.

    The floor follows each channel's peak over the whole trajectory, so that a field that has gone
    flat is not judged by its round-off. A channel that was always flat is left out.
    """
    scores = []
    for trajectory in zip(predicted, true, observed, strict=True):
        p, t, o = map(spectra, trajectory)
        peaks = np.concatenate([o, t]).max(axis=0)
        peak = peaks[:, 1:].max(axis=1, initial=0)
        varies = peak > peaks[:, 0] * np.finfo(np.float32).eps ** 2
        p, t = (np.maximum(e[:, varies, 1:], SPECTRUM_FLOOR * peak[varies, None]) for e in (p, t))
        scores.append(np.abs(np.log10(p / t)).mean() if varies.any() else np.nan)
    return np.array(scores)
