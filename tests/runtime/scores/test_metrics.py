"""The scores, and their standard errors."""

import numpy as np
import pytest

from runtime.scores import estimates, metrics


def test_relative_l2_is_eq_7_for_each_trajectory():
    true = np.random.default_rng(0).standard_normal((2, 3, 2, 4, 5))
    predicted = true * np.reshape([1.1, 0.5], (2, 1, 1, 1, 1))
    np.testing.assert_allclose(metrics.relative_l2(predicted, true), [0.1, 0.5])
    np.testing.assert_allclose(metrics.frame_errors(predicted, true), [[0.1] * 3, [0.5] * 3])


def test_time_above_is_the_last_correlated_frame_and_survives_flat_ones():
    true = np.random.default_rng(0).standard_normal((2, 4, 1, 6, 6))
    predicted = true * np.reshape([[1, -1, 2, 0], [0, 0, -1, 0]], (2, 4, 1, 1, 1)) + 3
    np.testing.assert_array_equal(
        metrics.time_above(metrics.correlations(predicted, true)), [0.75, 0]
    )


def test_vrmse_scales_each_field_by_its_own_variance_and_survives_flat_ones():
    true = np.random.default_rng(0).standard_normal((2, 3, 2, 4, 5)) * [[[1]], [[100]]] + 7
    offset = true.std(axis=(3, 4), ddof=1, keepdims=True) * [[[0.1]], [[0.5]]]
    np.testing.assert_allclose(metrics.vrmse(true + offset, true), [0.3, 0.3], rtol=1e-5)
    np.testing.assert_allclose(metrics.vrmse(0 * true + 1e-4, 0 * true), [0.1**0.5] * 2)


def test_a_wave_lands_in_its_own_shell_along_either_axis():
    x, y = np.ogrid[:8, :16]
    waves = np.sin(2 * np.pi * 3 * x / 8) + 0 * y, np.sin(2 * np.pi * 4 * y / 16) + 0 * x
    assert metrics.spectra(np.array([waves])).argmax(axis=-1).tolist() == [[3, 2]]


def test_spectrum_distance_sees_amplitude_and_not_phase_offset_or_units():
    true = np.random.default_rng(0).standard_normal((2, 3, 2, 8, 12)) * [[[1]], [[1e4]]]

    def distance(predicted):
        return metrics.spectrum_distance(predicted, true, true)

    np.testing.assert_allclose(distance(np.roll(true, 3, axis=-1) + 5), 0, atol=1e-9)
    np.testing.assert_allclose([distance(10 * true), distance(true / 10)], 2)


def test_spectrum_distance_ignores_round_off_where_the_truth_is_smooth_or_flat():
    rng = np.random.default_rng(0)
    wave = np.sin(2 * np.pi * np.arange(16) / 16) * np.ones((16, 1))
    decayed = wave * np.reshape([1, 0.5, 1e-9, 0], (1, 4, 1, 1, 1))
    true = np.concatenate([decayed, np.full_like(decayed, 3.1)], axis=2).astype(np.float32)
    noisy = true + 1e-4 * rng.standard_normal(true.shape)
    assert metrics.spectrum_distance(noisy[:, 1:], true[:, 1:], true[:, :1]) < 1e-3
    assert metrics.spectrum_distance(noisy[:, 2:], true[:, 2:], true[:, :2]) == 0


def test_a_mean_has_the_usual_standard_error_and_leaves_out_nan():
    values = np.random.default_rng(0).standard_normal(9)
    found = estimates.mean(np.append(values, np.nan))
    assert found == pytest.approx((values.mean(), values.std(ddof=1) / 3, 9))
    assert estimates.mean(values[:1]) == (values[0], None, 1)
    assert estimates.mean(np.array([np.nan])) == (None, None, 0)


def test_a_correlation_is_pooled_and_its_error_is_the_scatter_between_data_sets():
    rng = np.random.default_rng(0)

    def draw():
        a = rng.standard_normal((30, 5)) + rng.standard_normal((30, 1))
        b = a + rng.standard_normal((30, 1))
        found = estimates.pooled(estimates.pearson, estimates.moments(a, b))
        assert found.value == pytest.approx(np.corrcoef(a.ravel(), b.ravel())[0, 1])
        return found[:2]

    values, errors = np.transpose([draw() for _ in range(200)])
    assert errors.mean() == pytest.approx(values.std(), rel=0.2)
    flat = estimates.moments(np.full((3, 4), 0.1), rng.random((3, 4)))
    assert estimates.pooled(estimates.pearson, flat).value == 0
