#include "formats/spec.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/error.h"

namespace dro {
namespace {

constexpr float kRangeMargin = 0.25f;     // of the training data's range, on either side
constexpr float kConstantMargin = 1e-5f;  // of a constant field's value
constexpr float kLargeOffset = 2;         // standard deviations, as in runtime/engine/spec.py
constexpr int kMaxWindowFrames = 256;
constexpr size_t kMaxFrameSize = size_t(1) << 26;

std::vector<float> floats(const Json& list) {
  std::vector<float> values;
  for (const Json& element : list.elements()) {
    if (std::abs(element.number()) > FLT_MAX) {
      fail(Fault::engine, "its '", list.key(), "' does not fit float32");
    }
    values.push_back(float(element.number()));
  }
  return values;
}

// For each channel, whether an optional list of indices names it.
std::vector<bool> listed(const Json& metadata, const char* key, size_t count) {
  std::vector<bool> found(count);
  if (const Json* list = metadata.find(key)) {
    for (const Json& index : list->elements()) found[index.integer(0, count - 1)] = true;
  }
  return found;
}

std::vector<Channel> read_scales(const Json& metadata, size_t count) {
  const auto column = [&](const char* key) {
    const std::vector<float> values = floats(metadata[key]);
    if (values.size() != count) fail(Fault::engine, "it needs one '", key, "' for each channel");
    return values;
  };
  const auto mean = column("mean"), std = column("std");
  const bool bounded = metadata.find("minimum") && !metadata["minimum"].elements().empty();
  const auto minimum = bounded ? column("minimum") : std::vector<float>(count, -INFINITY);
  const auto maximum = bounded ? column("maximum") : std::vector<float>(count, INFINITY);
  const auto constant = listed(metadata, "constant", count);
  const auto nonnegative = listed(metadata, "nonnegative", count);
  std::vector<Channel> scales;
  for (size_t i = 0; i < count; ++i) {
    if (std[i] < FLT_MIN) fail(Fault::engine, "its 'std' must be positive");
    const float margin = constant[i] ? kConstantMargin * std::abs(mean[i])
                                     : kRangeMargin * std::max(maximum[i] - minimum[i], std[i]);
    const float floor = nonnegative[i] ? 0 : -INFINITY;
    const float origin = std::abs(mean[i]) > kLargeOffset * std[i] ? mean[i] : 0;
    scales.push_back(
        {mean[i], std[i], minimum[i] - margin, maximum[i] + margin, floor, origin, constant[i]});
  }
  return scales;
}

Calibration read_calibration(const Json& entry, const Spec& spec) {
  Calibration calibration;
  calibration.ddim_steps = int(entry["ddim_steps"].integer(1, kMaxDdimSteps));
  calibration.tau = entry["tau"].number();
  if (const Json* value = entry.find("tolerance")) calibration.tolerance = value->number();
  if (const Json* value = entry.find("error_gain")) calibration.error_gain = value->number();
  if (const Json* value = entry.find("error_power")) calibration.error_power = value->number();
  if (const Json* value = entry.find("size_power")) calibration.size_power = value->number();
  if (const Json* value = entry.find("member_gain")) calibration.member_gain = value->number();
  if (!(calibration.member_gain >= 1)) fail(Fault::engine, "its 'member_gain' must be 1 or more");
  if (const Json* value = entry.find("short_windows")) calibration.short_windows = value->boolean();
  if (const Json* value = entry.find("step"))
    calibration.step = int(value->integer(0, spec.future));
  if (const Json* value = entry.find("hindcast_limits"))
    calibration.hindcast_limits = floats(*value);
  if (!calibration.hindcast_limits.empty()) {
    if (spec.context < 2) fail(Fault::engine, "a hindcast needs two frames of context");
    if (calibration.hindcast_limits.size() != kHindcastMeasures * spec.channels.size())
      fail(Fault::engine, "it needs ", kHindcastMeasures, " 'hindcast_limits' for each channel");
    calibration.hindcast_order =
        int(entry["hindcast_order"].integer(0, spec.highest_hindcast_order()));
  }
  if (const Json* value = entry.find("rate_limits")) calibration.rate_limits = floats(*value);
  if (const size_t count = calibration.rate_limits.size();
      count && count != 2 * spec.channels.size())
    fail(Fault::engine, "it needs two 'rate_limits' for each channel");
  return calibration;
}

}  // namespace

Spec::Spec(const Json& metadata) {
  // Each format added keys whose defaults are what the earlier ones meant.
  if (const double format = metadata["diffusion_rollout"].number();
      format < 1 || format > kFormat || format != std::floor(format)) {
    fail(Fault::engine, "it has format ", format, ", and this release reads formats 1 to ", kFormat,
         "; upgrade diffusion-rollout");
  }
  if (metadata["schedule"].string() != "cosine") {
    fail(Fault::engine, "its schedule is not 'cosine', the only one supported");
  }
  const auto& grid = metadata["grid"].elements();
  if (grid.size() != 2) fail(Fault::engine, "its grid is not two-dimensional");
  nx = int(grid[0].integer(1, 1 << 16));
  ny = int(grid[1].integer(1, 1 << 16));
  context = int(metadata["context"].integer(1, kMaxWindowFrames));
  future = int(metadata["future"].integer(1, kMaxWindowFrames));
  for (const Json& name : metadata["channels"].elements()) channels.push_back(name.string());
  if (channels.empty() || frame_size() > kMaxFrameSize) {
    fail(Fault::engine, "a frame must hold from 1 to ", kMaxFrameSize, " values");
  }
  scales = read_scales(metadata, channels.size());
  if (const Json* value = metadata.find("max_rows")) max_rows = int(value->integer(2, kMaxRows));
  if (const Json* value = metadata.find("ddim_steps"))
    ddim_steps = int(value->integer(1, kMaxDdimSteps));
  if (const Json* value = metadata.find("ddim_steps_fixed")) ddim_steps_fixed = value->boolean();
  if (const Json* value = metadata.find("causal")) causal = value->boolean();
  if (const Json* value = metadata.find("central")) central = value->boolean();
  if (const Json* value = metadata.find("noise_values"))
    noise_values = int(value->integer(0, frame_size()));
  if (const Json* value = metadata.find("change_scale")) {
    if (value->number() < 0 || value->number() > FLT_MAX)
      fail(Fault::engine, "its 'change_scale' must be 0 or a positive float32");
    change_scale = float(value->number());
  }
  if (const Json* value = metadata.find("probe")) probe = floats(*value);
  if (const Json* list = metadata.find("calibrations")) {
    for (const Json& entry : list->elements())
      calibrations.push_back(read_calibration(entry, *this));
  }
}

const Calibration* Spec::calibration(int ddim_steps) const {
  for (const Calibration& entry : calibrations) {
    if (entry.ddim_steps == ddim_steps) return &entry;
  }
  return nullptr;
}

}  // namespace dro
