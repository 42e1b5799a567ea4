// What decides whether a frame is trusted (docs/reference/calibration.md).
#pragma once

#include <array>
#include <cmath>

#include "core/window.h"

namespace dro {

// Why a frame is not trusted. The first reason to arise holds until real frames are given.
// Saved rollouts, unfinished runs and the C interface store these numbers.
enum class Withheld : int32_t {
  none,
  uncertain,
  hindcast,
  out_of_range,
  uncalibrated,
  old_calibration,
  old_run,
  model_changed,  // only in an unfinished run, so the C interface has no name for it
};
constexpr int kWithheldReasons = 8;

inline const char* describe(Withheld reason) {
  constexpr const char* kTexts[kWithheldReasons] = {
      "",
      "the estimated error has reached the tolerance",
      "the observed frames failed the hindcast: they do not evolve as the model expects",
      "the frames hold values far outside the range of the training data",
      "the engine has not been calibrated on data that is new to its model, at this number of DDIM "
      "steps",
      "an earlier release calibrated the engine; calibrate it again with `diffusion-rollout "
      "calibrate`",
      "an earlier release began the rollout, and did not check its observed frames",
      "another model began the forecast, so the error of later frames cannot be estimated",
  };
  return kTexts[int(reason)];
}

// What a hindcast measures in one field. runtime/engine/trust.py names them.
constexpr int kHindcastMeasures = 10;
using HindcastMeasures = std::array<float, kHindcastMeasures>;

// A rate is measured half as keenly where the change is only so many times the spread.
constexpr double kSpreadsInRate = 10;

// From the field's sums in the report of a hindcast's window.
inline HindcastMeasures measure_hindcast(const float* sums) {
  const auto ratio = [](double above, double below) { return above == 0 ? 0 : above / below; };
  const auto norm = [&](HindcastSum which) { return std::sqrt(double(sums[which])); };
  const double miss = norm(kMiss), change = norm(kChange), spread = norm(kSpread);
  // Scatter cancels in the miss along the change, so that shows a rate that is off by a few
  // percent. Spread is added to the change, so that a field that hardly moves is not judged by its
  // noise.
  const float ahead =
      float(ratio(sums[kMissAlongChange], change * (change + kSpreadsInRate * spread)));
  const double earlier = norm(kEarlierChange);
  const float uneven = float(ratio(std::abs(change - earlier), change + earlier + spread));
  return {float(ratio(miss, norm(kSize))),
          float(ratio(miss, change + spread)),
          float(ratio(miss, spread)),
          ahead,
          -ahead,
          uneven,
          sums[kMean],
          -sums[kMean],
          sums[kMeanChange],
          -sums[kMeanChange]};
}

// From those of a `kRateHindcast`: the observed change along the forecast one, as a multiple of it.
// Change that the model could not foresee has no part along it, and so does not count.
inline float measure_rate(const float* sums) {
  const double along = double(sums[kChange]) + sums[kMissAlongChange];
  const double forecast = along + sums[kMissAlongChange] + sums[kMiss];
  return along == forecast ? 1 : float(along / forecast);
}

}  // namespace dro
