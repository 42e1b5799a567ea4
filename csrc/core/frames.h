// A host's own array of frames, and its element-wise conversion to and from ours.
#pragma once

#include <stddef.h>

#include "core/noise.h"

namespace dro {

// Frames (time, channel, x, y) of float or double, in host or device memory.
struct Frames {
  void* data;
  int64_t strides[4];  // in elements
  bool is_double, on_device;
};

DRO_SHARED Frames skip(Frames frames, int64_t elements) {
  frames.data = static_cast<char*>(frames.data) + elements * (frames.is_double ? 8 : 4);
  return frames;
}

// A copy between a host's frames and `size` dense floats.
struct Conversion {
  Frames theirs;
  float* ours;
  size_t size;
  uint32_t channels, nx, ny;
  bool to_ours;
};

template <class Real>
DRO_SHARED void exchange(Real& theirs, float& ours, bool to_ours) {
  if (to_ours) {
    ours = float(theirs);
  } else {
    theirs = ours;
  }
}

DRO_SHARED void convert_element(const Conversion& c, size_t i) {
  const int64_t line = i / c.ny, plane = line / c.nx;
  const int64_t* strides = c.theirs.strides;
  const int64_t at = plane / c.channels * strides[0] + plane % c.channels * strides[1] +
                     line % c.nx * strides[2] + int64_t(i % c.ny) * strides[3];
  if (c.theirs.is_double) {
    exchange(static_cast<double*>(c.theirs.data)[at], c.ours[i], c.to_ours);
  } else {
    exchange(static_cast<float*>(c.theirs.data)[at], c.ours[i], c.to_ours);
  }
}

}  // namespace dro
