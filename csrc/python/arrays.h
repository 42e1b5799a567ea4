// Python's arrays as the core sees them: NumPy's in host memory, and DLPack's on a GPU.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <vector>

#include "core/trajectory_queue.h"

namespace dro {

// A host's array (trajectory, time, channel, x, y).
struct Trajectories {
  Frames first;
  int64_t stride;  // in elements
  Frames at(int64_t trajectory, int64_t time) const {
    return skip(first, trajectory * stride + time * first.strides[0]);
  }
};

// A float or double array of any strides, which keeps its memory alive.
struct Array {
  explicit Array(pybind11::array array);
  // Takes over the tensor in a "dltensor" capsule.
  explicit Array(pybind11::capsule capsule);
  // Uninitialised dense floats on a GPU.
  Array(Device& device, std::vector<int64_t> shape);

  pybind11::capsule to_dlpack() const;

  // The last four axes as frames, after checking the shape and where the array lives.
  Trajectories trajectories(const Engine& engine, int64_t count, int64_t first_frame,
                            int64_t frames) const;

  std::shared_ptr<void> owner;
  void* data = nullptr;
  std::vector<int64_t> shape, strides;
  bool is_double = false;
  int gpu = -1;
};

// Orders the batch's copies after the work that made the array.
void follow_producer(Batch& batch, const Array& array);

// The leading axes, and then (channel, x, y).
std::vector<pybind11::ssize_t> frames_shape(const Spec& spec,
                                            std::vector<pybind11::ssize_t> leading);

}  // namespace dro
