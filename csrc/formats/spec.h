// What an engine says about its model (docs/reference/formats.md).
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/trust.h"
#include "formats/json.h"

namespace dro {

constexpr int kFormat = 4;
constexpr int kMaxRows = 65535;  // a CUDA grid's second dimension
constexpr int kDefaultDdimSteps = 10, kMaxDdimSteps = 1000;

struct Calibration {
  int ddim_steps = 0;
  int step = 0;  // a fixed step to take in place of τ, or 0
  double tau = 0, tolerance = 0, error_gain = 0, error_power = 1, size_power = 1;
  double member_gain = 1;  // multiplies the error estimate of a member that accepts samples
  bool short_windows = false;
  std::vector<float> hindcast_limits;  // (channel, measure of the miss)
  int hindcast_order = 0;
  std::vector<float> rate_limits;  // (channel, least and most), or none for no `kRateHindcast`

  // Why no frame can be trusted under it, if none can.
  Withheld withheld() const {
    if (!(error_gain > 0 && tolerance > 0)) return Withheld::uncalibrated;
    return hindcast_limits.empty() ? Withheld::old_calibration : Withheld::none;
  }
};

struct Spec {
  Spec() = default;
  explicit Spec(const Json& metadata);

  size_t frame_size() const { return channels.size() * nx * ny; }
  int rows_per_trajectory(int samples) const { return samples + central; }
  const Calibration* calibration(int ddim_steps) const;
  // The last frame is the one to forecast, so the extrapolation does not use it.
  int highest_hindcast_order() const { return context - 2 < 2 ? context - 2 : 2; }

  int nx = 0, ny = 0, context = 0, future = 0, max_rows = kMaxRows;
  int ddim_steps = kDefaultDdimSteps;
  bool ddim_steps_fixed = false;  // whether the model was made for that S alone
  bool causal = false;            // whether no frame depends on a later one
  bool central = false;           // whether a row with no noise gives a central forecast
  int noise_values = 0;           // how many of a row's first values the network reads; 0 for all
  float change_scale = 0;
  std::vector<std::string> channels;
  std::vector<Channel> scales;
  std::vector<float> probe;
  std::vector<Calibration> calibrations;
};

}  // namespace dro
