// A back end is only a denoiser. The core owns the buffers, the noise and the loop around it.
#pragma once

#include <memory>
#include <vector>

#include "device/device.h"
#include "formats/engine_file.h"

namespace dro {

// What a denoiser works on. A row is one sample of one trajectory, or its central forecast, which
// is a sample with no noise. `samples` counts both, so row r belongs to trajectory r / samples. The
// addresses never change.
struct Binding {
  Device& device;
  Stream& stream;
  const Spec& spec;
  const float* context;  // normalised: (trajectory, C, frame) if `causal`, else (row, C, frame)
  float* x;              // normalised: (row, n, frame), dense for the n that `ddim_step` is given
  // In host memory, each trajectory's own n in this window. Its frames from there on are never
  // read, so a denoiser that is not captured may skip them.
  const int32_t* horizons;
  int max_rows, samples;
  std::vector<float> levels;  // one for each DDIM step, and a last 0
  bool capturable, causal;    // the back end's own
};

class Denoiser {
 public:
  virtual ~Denoiser() = default;
  // Called once a window, when the context has changed.
  virtual void prepare(int rows) = 0;
  // x ← a·x + b·v(x, levels[index]), where x holds the first n = `frames` future frames. That is F
  // unless the back end is causal.
  virtual void ddim_step(int rows, int frames, int index, float a, float b) = 0;
};

// Turns a network that only writes v, as the ONNX graph does, into a denoiser.
class VelocityDenoiser : public Denoiser {
 public:
  explicit VelocityDenoiser(const Binding& binding)
      : binding_(binding),
        level_(binding.device.allocate<float>(1)),
        v_(binding.device.allocate<float>(size(binding.max_rows, binding.spec.future))) {}

  void ddim_step(int rows, int frames, int index, float a, float b) final {
    binding_.stream.fill(level_.get(), binding_.levels[index], 1);
    wait_unless_capturable();
    velocity(rows, frames);
    binding_.stream.update(binding_.x, v_.get(), a, b, size(rows, frames));
  }

 protected:
  // Writes `v_`, which is shaped like x, from the context, x and `level_`.
  virtual void velocity(int rows, int frames) = 0;

  // A library that synchronises by itself may also read its inputs outside our stream.
  void wait_unless_capturable() {
    if (!binding_.capturable) binding_.stream.wait();
  }

  size_t size(int rows, int frames) const { return binding_.spec.frame_size() * rows * frames; }

  const Binding binding_;
  const Buffer<float> level_, v_;
};

// A loaded network. Its weights are shared by all the denoisers that it makes.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::unique_ptr<Denoiser> bind(const Binding& binding) = 0;

  std::string name;
  bool capturable = false;
  // Whether it takes one context for each trajectory, and any number of leading future frames. Only
  // that of a causal engine can. One that does not is given whole windows.
  bool causal = false;
  // Whether it must run once with each number of rows and frames before it can be captured.
  bool needs_warm_up = false;
  size_t row_bytes = 0;  // its own device memory for each row
};

// The back end for dit.kernels.
std::shared_ptr<Backend> load_kernels(const EngineFile& file, std::shared_ptr<Device> device);

}  // namespace dro
