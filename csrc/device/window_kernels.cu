// The CUDA form of a window. cuda_device.cpp launches these through the driver.
#include "core/frames.h"
#include "core/window.h"

using namespace dro;

static __device__ size_t thread_index() { return size_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Grid: (quads, slot, C + n).
extern "C" __global__ void begin_window(const Window w) {
  if (4 * thread_index() < w.frame_size) begin_quad(w, blockIdx.y, blockIdx.z, thread_index());
}

// Grid: (elements).
extern "C" __global__ void update(float* x, const float* v, float a, float b, size_t size) {
  const size_t i = thread_index();
  if (i < size) x[i] = ddim_update(x[i], v[i], a, b);
}

// Grid: (entry of the report, slot). One pass over the samples, and nothing written but the answer.
extern "C" __global__ void __launch_bounds__(kLanes) measure_spread(const Window w) {
  __shared__ double lanes[kLanes];
  const uint32_t entry = blockIdx.x, slot = blockIdx.y, lane = threadIdx.x;
  if (!entry_is_used(w, slot, entry)) return;  // the whole block
  double total = 0;
  sum_entry(w, slot, entry, [&](uint32_t first, uint32_t end, auto term) {
    for (uint32_t i = first / kLanes * kLanes + lane; i < end; i += kLanes) {
      if (i >= first) total += term(i, w.channels[i / w.cells]);
    }
  });
  lanes[lane] = total;
  for (uint32_t half = kLanes / 2; half > 0; half /= 2) {
    __syncthreads();
    if (lane < half) lanes[lane] += lanes[lane + half];
  }
  if (lane == 0) report_entry(w, slot, entry, lanes[0]);
}

// Grid: (quads, slot, C + n). A thread takes four elements, a block's width apart.
extern "C" __global__ void advance_window(const Window w) {
  if (blockIdx.z == 0 && thread_index() == 0) report_step(w, blockIdx.y);
  advance_frame(w, blockIdx.y, blockIdx.z, [&](auto write) {
    for (uint32_t part = 0; part < 4; ++part) {
      const uint32_t i = (4 * blockIdx.x + part) * blockDim.x + threadIdx.x;
      if (i < w.frame_size) write(i, w.channels[i / w.cells]);
    }
  });
}

// Grid: (elements).
extern "C" __global__ void convert(const Conversion c) {
  if (thread_index() < c.size) convert_element(c, thread_index());
}
