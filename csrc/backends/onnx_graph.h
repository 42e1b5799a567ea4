// The ONNX graph's inputs and output (docs/reference/formats.md), for every back end.
#pragma once

#include <array>

#include "backends/backend.h"

namespace dro {

constexpr size_t kGraphInputs = 3, kGraphTensors = 4;
constexpr const char* kTensorNames[kGraphTensors] = {"context", "x", "level", "v"};

using Shape = std::vector<int64_t>;

inline std::array<Shape, kGraphTensors> graph_shapes(const Spec& spec, int rows) {
  const int64_t channels = spec.channels.size();
  const Shape x{rows, spec.future, channels, spec.nx, spec.ny};
  return {Shape{rows, spec.context, channels, spec.nx, spec.ny}, x, Shape{1}, x};
}

class GraphDenoiser : public VelocityDenoiser {
 protected:
  using VelocityDenoiser::VelocityDenoiser;

  // Where each tensor lies, from `row` on.
  std::array<float*, kGraphTensors> addresses(int row = 0) const {
    const size_t at = size(row, binding_.spec.future);
    return {const_cast<float*>(binding_.context) + size(row, binding_.spec.context),
            binding_.x + at, level_.get(), v_.get() + at};
  }
};

}  // namespace dro
