// What an engine says about its model (docs/formats.md).
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "json.h"
#include "window.h"

namespace dro {

constexpr int kFormat = 2;
constexpr int kMaxRows = 65535;  // a CUDA grid's second dimension
constexpr int kDefaultDdimSteps = 10, kMaxDdimSteps = 1000;

struct Calibration {
  int ddim_steps = 0;
  int step = 0;  // a fixed step to take in place of τ, or 0
  double tau = 0, tolerance = 0, error_gain = 0, error_power = 1;
  bool short_windows = false;
};

struct Spec {
  Spec() = default;
  explicit Spec(const Json& metadata);

  size_t frame_size() const { return channels.size() * nx * ny; }
  const Calibration* calibration(int ddim_steps) const;

  int nx = 0, ny = 0, context = 0, future = 0, max_rows = kMaxRows;
  int ddim_steps = kDefaultDdimSteps;
  bool ddim_steps_fixed = false;  // whether the model was made for that S alone
  bool causal = false;            // whether no frame depends on a later one
  float change_scale = 0;
  std::vector<std::string> channels;
  std::vector<Channel> scales;
  std::vector<float> probe;
  std::vector<Calibration> calibrations;
};

}  // namespace dro
