// The window loop: noise, DDIM steps, spread, step rule and advance, for many trajectories at once.
#pragma once

#include <map>

#include "core/engine.h"

namespace dro {

constexpr int64_t kMaxFrames = 100'000'000;

// What is known of one predicted frame.
struct FrameReport {
  float uncertainty;
  float gathered;        // uncertainty since the last real frame; infinite once a context strays
  float error_estimate;  // of the worst field; NaN if the engine has no trust fit
  int32_t step;          // 0 if the frame is not finite
  int32_t withheld;      // a `Withheld`, which is 0 if the frame is trusted
};

// All there is to a trajectory between two windows.
struct Trajectory {
  StepRule rule;
  Key key{};
  uint32_t member = 0;  // of an ensemble. Member 0 accepts the central forecast, if there is one.
  uint32_t start = 0;
  float gathered = 0;
  int horizon = rule.horizon;      // how many frames the next window predicts
  const float* context = nullptr;  // C frames in physical units, in the device's memory
  Withheld withheld = rule.withheld();
  int hindcast_order = -1;  // unless the next window is a hindcast

  // Starts trust anew, from a context of real frames.
  void observe() {
    gathered = 0;
    withheld = rule.withheld();
    hindcast_order = withheld == Withheld::none ? rule.calibration->hindcast_order : -1;
  }
  bool awaits_hindcast() const { return hindcast_order >= 0; }
  void withhold(Withheld reason) {
    if (withheld == Withheld::none) withheld = reason;
  }
};

// What one window gave one trajectory. It stays valid until the window after next is launched.
struct AcceptedFrames {
  const float* frames;  // the accepted ones, in the device's memory, with the context before them
  int step;
  int finite;  // how many of them come before the first that is not finite
};

class Batch {
 public:
  // Without `capture` a GPU launches each kernel on its own, which suits profilers and debuggers.
  Batch(std::shared_ptr<const Engine> engine, int capacity, int samples, int ddim_steps,
        bool capture = true);
  ~Batch() { drain(); }

  // The stream for frames going in and out. It runs beside the windows, and `launch` waits for it.
  Stream& copies() const { return *copies_; }
  // Copies at most a window's worth of frames between a host's array and the device.
  void load(const Frames& from, float* to, int count);
  void store(const float* from, const Frames& to, int count);
  // Waits for all work and reports nothing, so that memory can be released after a failure.
  void drain() noexcept;

  // Room for the first context of the trajectory in `slot`, which the next window reads.
  float* first_context(int slot) const { return starts_.get() + slot * context_size(); }

  // A window is `assign` for slots 0 to count - 1, `launch`, `wait`, and `accept` for each slot.
  void assign(int slot, const Trajectory& trajectory);
  void launch(int count);
  void wait() { stream_->wait(); }
  // Moves the trajectory on, and writes a report for each accepted frame.
  AcceptedFrames accept(int slot, Trajectory& trajectory, FrameReport* reports) const;
  // In place of `accept`, if the trajectory awaited a hindcast. Its frames are left as they were,
  // and it may then await the hindcast of its rate.
  void judge_hindcast(int slot, Trajectory& trajectory) const;
  HindcastMeasures hindcast_measures(int slot, int channel) const;
  float hindcast_rate(int slot, int channel) const;
  // How many frames the trajectory's next window predicts.
  int horizon_of(const Trajectory& trajectory) const;

  // The last window's horizon n, its uncertainty (n,), and its samples (K, n, frame) in physical
  // units.
  int horizon(int slot) const { return horizons_[slot]; }
  const float* uncertainty(int slot) const { return report_.get() + slot * report_size(window_); }
  void read_samples(int slot, float* to);

  // Whether `count` frames in the device's memory are finite.
  bool finite(const float* frames, int count);

  // Prepares the window for `count` trajectories and a horizon, ahead of its first launch.
  const std::function<void()>& window_for(int count, int horizon);
  // Whether `launch` returns while the window still runs.
  bool launch_is_asynchronous() const { return engine->backend->capturable; }

  const std::shared_ptr<const Engine> engine;
  const Spec& spec;
  const int capacity, samples, ddim_steps;
  const int rows_each;  // a trajectory's samples, and its central forecast if the engine has one

 private:
  size_t context_size() const { return spec.context * spec.frame_size(); }
  size_t history_size() const { return (spec.context + spec.future) * spec.frame_size(); }
  const float* field_report(int slot, int channel) const;
  void check_context_range(int slot, Trajectory& trajectory) const;
  double estimate_error(int slot, int lead, const Trajectory& trajectory) const;
  int padded_count(int count) const;
  int frames_for(int horizon) const;
  void enqueue_window(int count, int frames);
  void transfer(const Frames& theirs, float* ours, int count, bool to_ours);

  const bool capture_;
  std::unique_ptr<Stream> stream_, copies_;
  Buffer<Channel> channels_;
  Buffer<float> starts_, histories_, context_, x_, device_report_;
  Buffer<Slot> device_slots_;
  Buffer<Slot> slots_;              // pinned
  Buffer<float> report_, staging_;  // pinned
  std::vector<int32_t> horizons_;
  Window window_{};
  std::unique_ptr<Denoiser> denoiser_;
  std::map<std::pair<int, int>, std::function<void()>> windows_;  // by their slots and frames
  int history_written_ = 0;  // which history the next window writes, while the other is read
};

}  // namespace dro
