#include "core/trajectory_queue.h"

#include <algorithm>

namespace dro {
namespace {

struct Running {
  int64_t index;
  Trajectory trajectory;
  bool finished = false;
};

class Scheduler {
 public:
  Scheduler(Batch& batch, const StepRule& rule, int64_t frames, Job& job)
      : batch_(batch),
        rule_(rule),
        frames_(frames),
        job_(job),
        reports_(size_t(batch.capacity) * batch.spec.future) {}

  int64_t run() {
    int64_t windows = 0;
    while (refill()) {
      for (size_t slot = 0; slot < running_.size(); ++slot)
        batch_.assign(int(slot), running_[slot].trajectory);
      batch_.launch(int(running_.size()));
      deliver();  // the last window's frames travel while this one runs
      batch_.wait();
      for (int slot = 0; slot < int(running_.size()); ++slot) {
        if (Trajectory& trajectory = running_[slot].trajectory; trajectory.awaits_hindcast()) {
          batch_.judge_hindcast(slot, trajectory);
        } else {
          accept(slot);
          ++windows;
        }
      }
      if (!batch_.launch_is_asynchronous()) deliver();
    }
    deliver();
    batch_.copies().wait();
    return windows;
  }

 private:
  bool refill() {
    const auto finished = [](const Running& r) { return r.finished; };
    running_.erase(std::remove_if(running_.begin(), running_.end(), finished), running_.end());
    while (!exhausted_ && int(running_.size()) < batch_.capacity) {
      const std::optional<TrajectoryStart> start = job_.next();
      exhausted_ = !start;
      if (start) admit(*start);
    }
    return !running_.empty();
  }

  void admit(const TrajectoryStart& start) {
    check_range("done", start.done, 0, frames_ - 1);
    check_range("horizon", start.horizon, 0, batch_.spec.future);
    check_range("withheld", int(start.withheld), 0, kWithheldReasons - 1);
    if (!(start.gathered >= 0))
      fail(Fault::input, "gathered must be 0 or more, not ", start.gathered);
    float* context = batch_.first_context(int(running_.size()));
    batch_.load(start.context, context, batch_.spec.context);
    const int horizon = rule_.short_windows && start.horizon ? start.horizon : rule_.horizon;
    Trajectory trajectory{rule_,          start.key, start.member, start.done,
                          start.gathered, horizon,   context};
    if (start.withheld != Withheld::none) {
      trajectory.withheld = start.withheld;
    } else if (start.gathered == 0) {
      trajectory.observe();
    } else if (std::isinf(start.gathered)) {
      trajectory.withhold(Withheld::out_of_range);
    }
    running_.push_back({started_++, trajectory});
  }

  void accept(int slot) {
    Running& r = running_[slot];
    FrameReport* reports = &reports_[size_t(slot) * batch_.spec.future];
    const int64_t time = r.trajectory.start;
    const AcceptedFrames outcome = batch_.accept(slot, r.trajectory, reports);
    const int wanted = int(std::min<int64_t>(outcome.step, frames_ - time));
    const int count = std::min(wanted, outcome.finite);
    r.finished = time + count == frames_ || count < wanted;
    deliveries_.push_back({r.index, time, count, outcome.frames, reports, r.finished,
                           count < wanted, r.trajectory.gathered, r.trajectory.horizon,
                           r.trajectory.withheld});
  }

  void deliver() {
    if (!deliveries_.empty()) job_.deliver(deliveries_);
    deliveries_.clear();
  }

  Batch& batch_;
  const StepRule& rule_;
  const int64_t frames_;
  Job& job_;
  std::vector<Running> running_;
  std::vector<WindowResult> deliveries_;
  std::vector<FrameReport> reports_;  // (slot, F)
  int64_t started_ = 0;
  bool exhausted_ = false;
};

}  // namespace

int64_t roll_out(Batch& batch, const StepRule& rule, int64_t frames, Job& job) {
  check_range("frames", frames, 1, kMaxFrames);
  Entered entered(*batch.engine->device);
  try {
    return Scheduler(batch, rule, frames, job).run();
  } catch (...) {
    batch.drain();
    throw;
  }
}

}  // namespace dro
