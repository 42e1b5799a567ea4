// Runs any number of trajectories through a batch, each at its own pace. It holds nothing of a
// trajectory but what its slot needs, so its memory does not grow with the run.
#pragma once

#include "core/batch.h"

namespace dro {

// A trajectory at a window's boundary: its first, or one that a `WindowResult` described.
struct TrajectoryStart {
  Frames context;
  Key key;
  uint32_t member;
  uint32_t done = 0;   // frames
  float gathered = 0;  // 0 says that the context is real frames
  int horizon = 0;     // or 0 as after real frames
  Withheld withheld = Withheld::none;
};

// What one window added to one trajectory.
struct WindowResult {
  int64_t index;  // of the trajectory, counting the starts
  int64_t time;   // of the first frame
  int count;
  const float* frames;  // in the device's memory, with the window's context before them
  const FrameReport* reports;
  bool last, diverged;  // whether none follows, and whether that is for a frame that is not finite
  float gathered;       // these three belong to the next window's `TrajectoryStart`
  int horizon;
  Withheld withheld;
};

// Either call may throw to stop the run.
class Job {
 public:
  virtual ~Job() = default;
  // Called when a slot is free, until it gives none. The context must stay valid for the work
  // that is then put on the batch's stream of copies.
  virtual std::optional<TrajectoryStart> next() = 0;
  // Called once a window, while the next one runs if the device allows. The frames stay valid for
  // the work that this call puts on that stream.
  virtual void deliver(const std::vector<WindowResult>& deliveries) = 0;
};

// Takes each trajectory to `frames` frames, or to the last that is finite. A finished one's slot is
// refilled at once, and the batch shrinks for the tail. Returns the number of windows, summed over
// the trajectories, without their hindcasts.
int64_t roll_out(Batch& batch, const StepRule& rule, int64_t frames, Job& job);

}  // namespace dro
