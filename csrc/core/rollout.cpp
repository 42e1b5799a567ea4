#include "core/rollout.h"

#include <algorithm>

namespace dro {

Rollout::Rollout(std::shared_ptr<Batch> shared, const StepRule& rule, uint64_t seed, uint64_t id,
                 uint32_t member)
    : batch(std::move(shared)),
      trajectory_{rule, trajectory_key(seed, id, member), member},
      reports_(batch->spec.future) {
  Entered entered(*batch->engine->device);
  const Spec& spec = batch->spec;
  own_ = batch->engine->device->allocate<float>((spec.context + spec.future) * spec.frame_size());
  past_ = own_.get();
  // Every horizon that can come up, so that no later call allocates.
  batch->window_for(1, rule.horizon);
  for (int n = 2; rule.short_windows && n < rule.horizon; ++n) batch->window_for(1, n);
  if (rule.calibration && !rule.calibration->rate_limits.empty()) {
    Trajectory checking = trajectory_;
    checking.hindcast_order = kRateHindcast;
    batch->window_for(1, batch->horizon_of(checking));
  }
}

void Rollout::set_context(const Frames& frames, int64_t count) {
  if (count < batch->spec.context) {
    fail(Fault::input, "this engine needs ", batch->spec.context, " frames of context, and ", count,
         " are given");
  }
  append(frames, count, 0);
  trajectory_.start = 0;
}

void Rollout::push(const Frames& frames, int64_t count) {
  // Frames that complete the first context come before the start.
  const int64_t moved = std::max<int64_t>(held_ + count - batch->spec.context, 0) - waiting_.count;
  append(frames, count, int(std::clamp<int64_t>(batch->spec.context - count, 0, held_)));
  trajectory_.start += uint32_t(moved);
}

// Makes the context of the last `kept` past frames and the last of `frames`, or changes nothing.
void Rollout::append(const Frames& frames, int64_t count, int kept) {
  Entered entered(*batch->engine->device);
  const int context = batch->spec.context, fresh = int(std::min<int64_t>(count, context));
  const size_t size = batch->spec.frame_size();
  float* incoming = batch->first_context(0);
  batch->load(skip(frames, (count - fresh) * frames.strides[0]), incoming, fresh);
  if (!batch->finite(incoming, fresh))
    fail(Fault::input,
         "the input is not finite: it holds NaN, infinity or a value too large for float32");

  // A frame at a time, since the past frames may lie in `own_` already.
  for (int i = context - kept; i < context; ++i) {
    batch->copies().copy(own_.get() + (i - fresh) * size, past_ + i * size, size * sizeof(float));
  }
  batch->copies().copy(own_.get() + (context - fresh) * size, incoming,
                       fresh * size * sizeof(float));
  batch->copies().wait();
  trajectory_.context = past_ = own_.get();
  trajectory_.observe();
  trajectory_.horizon = trajectory_.rule.horizon;
  held_ = kept + fresh;
  waiting_ = {};
}

void Rollout::check_context() const {
  if (held_ < batch->spec.context) {
    fail(Fault::input, "the rollout has ", held_, " of the ", batch->spec.context,
         " frames of context that it needs; give it observed frames first");
  }
}

void Rollout::run_window(const Trajectory& trajectory) {
  Entered entered(*batch->engine->device);
  batch->assign(0, trajectory);
  batch->launch(1);
  batch->wait();
}

void Rollout::try_hindcast(int order) {
  check_context();
  if (batch->spec.context < 2) fail(Fault::input, "a hindcast needs two frames of context");
  Trajectory trial = trajectory_;
  trial.hindcast_order = order;
  run_window(trial);
}

std::vector<float> Rollout::hindcast_rates() {
  try_hindcast(kRateHindcast);
  std::vector<float> rates;
  for (int channel = 0; channel < int(batch->spec.channels.size()); ++channel)
    rates.push_back(batch->hindcast_rate(0, channel));
  return rates;
}

std::vector<HindcastMeasures> Rollout::hindcast(int order) {
  check_range("the hindcast's order", order, 0, std::max(batch->spec.highest_hindcast_order(), 0));
  try_hindcast(order);
  std::vector<HindcastMeasures> misses;
  for (int channel = 0; channel < int(batch->spec.channels.size()); ++channel)
    misses.push_back(batch->hindcast_measures(0, channel));
  return misses;
}

int Rollout::ready() {
  check_context();
  while (trajectory_.awaits_hindcast()) {
    run_window(trajectory_);
    batch->judge_hindcast(0, trajectory_);
  }
  if (no_frames_waiting()) {
    run_window(trajectory_);
    const AcceptedFrames outcome = batch->accept(0, trajectory_, reports_.data());
    past_ = outcome.frames - held_ * batch->spec.frame_size();
    waiting_ = {outcome.step, outcome.finite, 0};
  }
  if (waiting_.finite == 0) {
    fail(Fault::diverged, "the forecast is not finite at frame ",
         trajectory_.start - waiting_.count,
         "; check that the input has the units and range of the training data");
  }
  return waiting_.finite;
}

void Rollout::take(const Frames& to, int count) {
  Entered entered(*batch->engine->device);
  const size_t size = batch->spec.frame_size();
  batch->store(past_ + held_ * size, to, count);
  batch->copies().wait();
  past_ += count * size;
  waiting_ = {waiting_.count - count, waiting_.finite - count, waiting_.taken + count};
}

}  // namespace dro
