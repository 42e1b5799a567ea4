// One trajectory, which its host advances at its own pace, feeds with real frames, and saves.
#pragma once

#include "core/batch.h"

namespace dro {

class Rollout {
 public:
  Rollout(std::shared_ptr<Batch> batch, const StepRule& rule, uint64_t seed, uint64_t id,
          uint32_t member = 0);
  ~Rollout() { batch->drain(); }

  // Both take `count` real frames: as a fresh start, or after the last frame handed over.
  void set_context(const Frames& frames, int64_t count);
  void push(const Frames& frames, int64_t count);

  // How many accepted frames are waiting, after running a window if none was. Throws if the next
  // frame is not finite.
  int ready();
  bool no_frames_waiting() const { return waiting_.count == 0; }
  // What is known of the waiting frames.
  const FrameReport* reports() const { return reports_.data() + waiting_.taken; }
  // Why the next frame is not trusted, or if none is waiting the last one.
  Withheld withheld() const {
    return waiting_.finite ? Withheld(reports()->withheld) : trajectory_.withheld;
  }
  // Hands over the first `count` waiting frames.
  void take(const Frames& to, int count);

  // For calibration: how far a hindcast of the context misses in each field. It judges nothing.
  std::vector<HindcastMeasures> hindcast(int order);
  // Likewise, how fast each field changed, as a multiple of a forecast from one earlier frame.
  std::vector<float> hindcast_rates();

  // rollout_state.cpp. The format is in docs/reference/formats.md.
  size_t state_size() const;
  void save(char* state);
  void restore(const char* state, size_t size);

  const std::shared_ptr<Batch> batch;

 private:
  struct Waiting {
    int count = 0, finite = 0, taken = 0;
  };

  void append(const Frames& frames, int64_t count, int kept);
  void check_context() const;
  void try_hindcast(int order);
  void run_window(const Trajectory& trajectory);

  Trajectory trajectory_;  // as it stands after the waiting frames
  Buffer<float> own_;      // C + F frames, for those that no window wrote
  const float* past_;      // the last C frames that the host has seen, and then the waiting ones
  int held_ = 0;           // how many of the C there are so far, counting from the last
  Waiting waiting_;
  std::vector<FrameReport> reports_;
};

}  // namespace dro
