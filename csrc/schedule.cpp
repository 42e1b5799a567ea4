#include "schedule.h"

#include <algorithm>
#include <cmath>

namespace dro {
namespace {

struct Running {
  int64_t index;
  Trajectory trajectory;
  bool finished = false;
};

// Accepted frames that are still on the device.
struct Delivery {
  const float* frames;
  int64_t index, time;
  int count;
};

class Scheduler {
 public:
  Scheduler(Batch& batch, const Job& job) : batch_(batch), job_(job), reports_(batch.spec.future) {}

  int64_t run() {
    int64_t windows = 0;
    while (refill()) {
      for (size_t slot = 0; slot < running_.size(); ++slot)
        batch_.assign(int(slot), running_[slot].trajectory);
      batch_.launch(int(running_.size()));
      deliver();  // the last window's frames travel while this one runs
      batch_.wait();
      for (size_t slot = 0; slot < running_.size(); ++slot) accept(int(slot));
      windows += running_.size();
    }
    deliver();
    batch_.copies().wait();
    return windows;
  }

 private:
  bool refill() {
    const auto finished = [](const Running& r) { return r.finished; };
    running_.erase(std::remove_if(running_.begin(), running_.end(), finished), running_.end());
    for (; next_ < job_.trajectories && int(running_.size()) < batch_.capacity; ++next_) {
      float* context = batch_.first_context(int(running_.size()));
      batch_.load(job_.contexts.at(next_, 0), context, batch_.spec.context);
      running_.push_back({next_,
                          {job_.rule, trajectory_key(job_.seed, job_.ids[next_], 0), 0, 0,
                           job_.rule.horizon, context}});
    }
    return !running_.empty();
  }

  void accept(int slot) {
    Running& r = running_[slot];
    const int64_t time = r.trajectory.start;
    const Outcome outcome = batch_.accept(slot, r.trajectory, reports_.data());
    const int wanted = int(std::min<int64_t>(outcome.step, job_.frames - time));
    const int count = std::min(wanted, outcome.finite);
    std::copy_n(reports_.data(), count, job_.reports + r.index * job_.frames + time);
    deliveries_.push_back({outcome.frames, r.index, time, count});
    done_ += count;
    r.finished = time + count == job_.frames || count < wanted;
    if (count == wanted) return;
    if (time == 0 && !batch_.finite(batch_.first_context(slot), batch_.spec.context)) {
      fail(Fault::input, "the input is not finite in float32: see trajectory ", r.index);
    }
    blank(r.index, time + count);
  }

  void blank(int64_t index, int64_t from) {
    if (!nan_frame_) {
      nan_frame_ = batch_.engine->device->allocate<float>(batch_.spec.frame_size());
      batch_.copies().fill(nan_frame_.get(), NAN, batch_.spec.frame_size());
    }
    for (int64_t time = from; time < job_.frames; ++time) {
      job_.reports[index * job_.frames + time] = {NAN, NAN, NAN, 0, false};
      batch_.store(nan_frame_.get(), job_.output.at(index, time), 1);
    }
    done_ += job_.frames - from;
  }

  void deliver() {
    for (const Delivery& d : deliveries_)
      batch_.store(d.frames, job_.output.at(d.index, d.time), d.count);
    deliveries_.clear();
    job_.progress(done_);
    done_ = 0;
  }

  Batch& batch_;
  const Job& job_;
  std::vector<Running> running_;
  std::vector<Delivery> deliveries_;
  std::vector<FrameReport> reports_;
  Buffer<float> nan_frame_;
  int64_t next_ = 0, done_ = 0;
};

}  // namespace

int64_t roll_out(Batch& batch, const Job& job) {
  check_range("frames", job.frames, 1, kMaxFrames);
  Entered entered(*batch.engine->device);
  Scheduler scheduler(batch, job);
  try {
    return scheduler.run();
  } catch (...) {
    batch.abandon();
    throw;
  }
}

}  // namespace dro
