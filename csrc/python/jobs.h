// The two ways in which Python feeds the scheduler: from and to whole arrays, or piece by piece.
#pragma once

#include "python/arrays.h"

namespace dro {

template <class T>
using Dense = pybind11::array_t<T, pybind11::array::c_style>;

// Returns the reports (trajectory, time) and the number of windows. A trajectory that turns
// non-finite is NaN from there on, with a step of 0. `progress` is told how many more frames are
// done.
pybind11::tuple roll_out_arrays(Batch& batch, const Array& input, int64_t first_frame,
                                const Array& output, int64_t frames, const StepRule& rule,
                                uint64_t seed, const Dense<uint64_t>& ids,
                                const Dense<uint32_t>& members, const pybind11::object& progress);

// runtime/engine/stream.py describes the two functions. Returns the number of windows.
int64_t roll_out_stream(Batch& batch, int64_t frames, const StepRule& rule, uint64_t seed,
                        const pybind11::function& next, const pybind11::function& deliver);

}  // namespace dro
