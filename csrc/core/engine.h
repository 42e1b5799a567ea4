// A network on a device, checked against the PyTorch model that it came from.
#pragma once

#include <optional>

#include "backends/backend.h"

namespace dro {

constexpr int kMaxSamples = 256;
constexpr int kDefaultSamples = 2;
constexpr float kProbeLevel = 0.5f;

// The input (C + F, frame) of the probe, and where in v its values are taken.
std::vector<float> probe_input(size_t size);
inline size_t probe_index(size_t i, size_t size) { return i * uint64_t(2654435761) % size; }

// How a trajectory chooses its steps, and how its frames are judged.
struct StepRule {
  double tau = 0;
  int fixed_step = 0;  // or 0 to follow τ
  int ddim_steps = 0;
  int horizon = 0;             // how many frames the first window after real frames predicts
  bool short_windows = false;  // whether later horizons follow the steps
  const Calibration* calibration = nullptr;  // the engine's own

  // Why no frame is trusted under this rule, if none is.
  Withheld withheld() const {
    return calibration ? calibration->withheld() : Withheld::uncalibrated;
  }
};

class Engine {
 public:
  Engine(const EngineFile& file, std::shared_ptr<Device> device, std::shared_ptr<Backend> backend);

  // One network call on host arrays, in normalised units: context (trajectory, C, frame), and x and
  // v (trajectory, sample, `frames`, frame).
  void denoise(const float* context, const float* x, float level, int trajectories, int samples,
               int frames, float* v) const;

  // τ if given, else the step if given, else what was calibrated for S, else steps of F. S defaults
  // to the engine's, and short windows to the calibration's choice.
  StepRule step_rule(std::optional<double> tau, std::optional<int64_t> step,
                     std::optional<int64_t> ddim_steps, std::optional<bool> short_windows) const;

  void check_samples(int samples) const;
  // How many trajectories fit the engine's limit and the memory at hand.
  int largest_batch(int samples) const;

  const Spec spec;
  const std::shared_ptr<Device> device;
  const std::shared_ptr<Backend> backend;

 private:
  void check_probe() const;
};

}  // namespace dro
