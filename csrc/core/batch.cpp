#include "core/batch.h"

#include <algorithm>
#include <cmath>

namespace dro {
namespace {

constexpr double kQuarterTurn = 1.5707963267948966;
// No window starts this late, so a hindcast's noise is its own.
constexpr uint32_t kHindcastStart = uint32_t(1) << 31;

bool is_dense(const Frames& frames, const Spec& spec, int count) {
  const int64_t sizes[] = {count, int64_t(spec.channels.size()), spec.nx, spec.ny};
  int64_t stride = 1;
  for (int axis = 3; axis >= 0; stride *= sizes[axis--]) {
    if (sizes[axis] > 1 && frames.strides[axis] != stride) return false;
  }
  return !frames.is_double;
}

// A central forecast's errors in successive windows are close to independent, so their squares add.
// Its few uncertain windows, where a forecast may take a wrong turn, then outweigh the calm ones.
float gather(const Spec& spec, float before, float uncertainty) {
  if (!spec.central) return before + uncertainty;
  return float(std::sqrt(double(before) * before + double(uncertainty) * uncertainty));
}

// Each size needs its own graph, so sizes are rounded up to four significant bits.
int round_up(int size, int most) {
  int unit = 1;
  while (size > 16 * unit) unit *= 2;
  return std::min(most, (size + unit - 1) / unit * unit);
}

}  // namespace

Batch::Batch(std::shared_ptr<const Engine> shared, int capacity, int samples, int ddim_steps,
             bool capture)
    : engine(std::move(shared)),
      spec(engine->spec),
      capacity(capacity),
      samples(samples),
      ddim_steps(ddim_steps),
      rows_each(spec.rows_per_trajectory(samples)),
      capture_(capture && engine->backend->capturable) {
  check_range("ddim_steps", ddim_steps, 1, kMaxDdimSteps);
  const int largest = engine->largest_batch(samples);
  check_range("batch", capacity, 1, spec.max_rows / rows_each);
  if (capacity > largest) {
    fail(Fault::memory, "a batch of ", capacity, " does not fit in memory, which has room for ",
         largest, " trajectories at a time; use a smaller batch or fewer samples");
  }
  Device& device = *engine->device;
  Entered entered(device);
  stream_ = device.make_stream();
  copies_ = device.make_stream();

  const size_t channels = spec.channels.size(), rows = size_t(capacity) * rows_each;
  const Backend& backend = *engine->backend;
  window_.samples = samples;
  window_.rows = rows_each;
  window_.noise_values = spec.noise_values;
  window_.context_copies = backend.causal ? 1 : rows_each;
  const size_t contexts = size_t(capacity) * window_.context_copies;
  horizons_.assign(capacity, spec.future);
  window_.context_frames = spec.context;
  window_.future_frames = spec.future;
  window_.frame_size = uint32_t(spec.frame_size());
  window_.change_scale = spec.change_scale;
  window_.cells = spec.nx * spec.ny;
  channels_ = device.allocate<Channel>(channels);
  starts_ = device.allocate<float>(capacity * context_size());
  histories_ = device.allocate<float>(2 * capacity * history_size());
  context_ = device.allocate<float>(contexts * context_size());
  x_ = device.allocate<float>(rows * spec.future * spec.frame_size());
  device_report_ = device.allocate<float>(capacity * report_size(window_));
  device_slots_ = device.allocate<Slot>(capacity);
  report_ = device.allocate<float>(capacity * report_size(window_), true);
  slots_ = device.allocate<Slot>(capacity, true);
  staging_ = device.allocate<float>(std::max(spec.context, spec.future) * spec.frame_size(), true);
  stream_->copy(channels_.get(), spec.scales.data(), channels * sizeof(Channel));
  // A warm-up reads these before any window has written them.
  stream_->fill(context_.get(), 0, contexts * context_size());
  stream_->fill(x_.get(), 0, rows * spec.future * spec.frame_size());
  window_.slots = device_slots_.get();
  window_.channels = channels_.get();
  window_.context = context_.get();
  window_.x = x_.get();
  window_.report = device_report_.get();

  std::vector<float> levels;
  for (int i = ddim_steps; i >= 0; --i) levels.push_back(float(double(i) / ddim_steps));
  denoiser_ =
      engine->backend->bind({device, *stream_, spec, context_.get(), x_.get(), horizons_.data(),
                             int(rows), rows_each, levels, backend.capturable, backend.causal});
  stream_->wait();
}

void Batch::enqueue_window(int count, int frames) {
  // Under the cosine schedule each DDIM step turns (x, v) by the same angle.
  const double turn = kQuarterTurn / ddim_steps;
  const int rows = count * rows_each;
  window_.frames = frames;
  stream_->copy(device_slots_.get(), slots_.get(), count * sizeof(Slot));
  stream_->begin_window(window_, count);
  denoiser_->prepare(rows);
  for (int i = 0; i < ddim_steps; ++i)
    denoiser_->ddim_step(rows, frames, i, float(std::cos(turn)), float(-std::sin(turn)));
  stream_->measure_spread(window_, count);
  stream_->advance_window(window_, count);
  stream_->copy(report_.get(), device_report_.get(), count * report_size(window_) * sizeof(float));
}

int Batch::padded_count(int count) const { return capture_ ? round_up(count, capacity) : count; }

int Batch::frames_for(int horizon) const {
  if (!engine->backend->causal) return spec.future;
  return capture_ ? round_up(horizon, spec.future) : horizon;
}

const std::function<void()>& Batch::window_for(int count, int horizon) {
  count = padded_count(count);
  const int frames = frames_for(horizon);
  std::function<void()>& window = windows_[{count, frames}];
  if (window) return window;
  const auto enqueue = [this, count, frames] { enqueue_window(count, frames); };
  if (!capture_) return window = enqueue;
  if (engine->backend->needs_warm_up) {
    denoiser_->prepare(count * rows_each);
    denoiser_->ddim_step(count * rows_each, frames, 0, 1, 0);
    stream_->wait();
  }
  return window = stream_->capture(enqueue);
}

int Batch::horizon_of(const Trajectory& t) const {
  return std::max(t.horizon, int(hidden_frames(window_, t.hindcast_order)));
}

void Batch::assign(int slot, const Trajectory& t) {
  float* history = histories_.get() + (size_t(history_written_) * capacity + slot) * history_size();
  const uint32_t start = t.awaits_hindcast() ? t.start | kHindcastStart : t.start;
  const bool has_fit = t.rule.withheld() == Withheld::none;
  // A rollout that an earlier release began goes on with the frames that it would have had.
  const bool applies_floor = t.withheld != Withheld::old_run;
  // A hindcast's limits were fitted on the central forecast, so it judges that for every member.
  const uint16_t accepted_row =
      spec.central && (t.member == 0 || t.awaits_hindcast()) ? samples : 0;
  slots_.get()[slot] = {t.context,
                        history,
                        t.rule.tau,
                        t.key,
                        start,
                        t.rule.fixed_step,
                        uint32_t(horizon_of(t)),
                        t.hindcast_order,
                        accepted_row,
                        has_fit,
                        applies_floor};
  horizons_[slot] = horizon_of(t);
}

void Batch::launch(int count) {
  Slot* slots = slots_.get();
  for (int slot = count; slot < padded_count(count); ++slot) {
    slots[slot] = slots[slot - 1];
    slots[slot].history += history_size();
  }
  const int longest = *std::max_element(horizons_.begin(), horizons_.begin() + count);
  const std::function<void()>& window = window_for(count, longest);
  window_.frames = frames_for(longest);  // for `read_samples`, since a replay does not set it
  copies_->wait();
  window();
  history_written_ ^= 1;
}

const float* Batch::field_report(int slot, int channel) const {
  return uncertainty(slot) + first_field_entry(window_) + channel * field_entries(window_);
}

void Batch::check_context_range(int slot, Trajectory& trajectory) const {
  const float* strays = uncertainty(slot) + spec.future;
  if (*std::max_element(strays, strays + spec.context) == 0) return;
  trajectory.gathered = INFINITY;
  trajectory.withhold(Withheld::out_of_range);
}

HindcastMeasures Batch::hindcast_measures(int slot, int channel) const {
  return spec.scales[channel].constant ? HindcastMeasures{}
                                       : measure_hindcast(field_report(slot, channel));
}

float Batch::hindcast_rate(int slot, int channel) const {
  return spec.scales[channel].constant ? 1 : measure_rate(field_report(slot, channel));
}

void Batch::judge_hindcast(int slot, Trajectory& trajectory) const {
  check_context_range(slot, trajectory);
  const Calibration& fit = *trajectory.rule.calibration;
  const bool of_rate = trajectory.hindcast_order == kRateHindcast;
  const float* limit = (of_rate ? fit.rate_limits : fit.hindcast_limits).data();
  bool passed = true;
  for (int channel = 0; channel < int(spec.channels.size()); ++channel) {
    if (of_rate) {
      const float rate = hindcast_rate(slot, channel);
      passed &= limit[2 * channel] <= rate && rate <= limit[2 * channel + 1];
    } else {
      for (const float measure : hindcast_measures(slot, channel)) passed &= measure <= *limit++;
    }
  }
  if (!passed) {
    trajectory.gathered = INFINITY;
    trajectory.withhold(Withheld::hindcast);
  }
  const bool rate_is_next =
      !of_rate && !fit.rate_limits.empty() && trajectory.withheld == Withheld::none;
  trajectory.hindcast_order = rate_is_next ? kRateHindcast : -1;
  trajectory.context = slots_.get()[slot].history;  // since another trajectory may take the slot
}

// The gathered uncertainty matters most to the field that is smallest, in normalised units.
double Batch::estimate_error(int slot, int lead, const Trajectory& trajectory) const {
  if (trajectory.rule.withheld() != Withheld::none) return NAN;
  double smallest = INFINITY;
  for (int channel = 0; channel < int(spec.channels.size()); ++channel) {
    if (!spec.scales[channel].constant)
      smallest = std::min<double>(smallest, field_report(slot, channel)[lead]);
  }
  const Calibration& fit = *trajectory.rule.calibration;
  const double uncertainty = trajectory.gathered / std::pow(std::sqrt(smallest), fit.size_power);
  const double gain = fit.error_gain * (trajectory.member == 0 ? 1 : fit.member_gain);
  return gain * std::pow(uncertainty, fit.error_power);
}

AcceptedFrames Batch::accept(int slot, Trajectory& trajectory, FrameReport* reports) const {
  const float* spread = uncertainty(slot);
  const float* history = slots_.get()[slot].history;
  const int step = int(spread[report_size(window_) - 1]);
  check_context_range(slot, trajectory);
  const float before = trajectory.gathered;
  int finite = 0;
  for (; finite < step && std::isfinite(spread[finite]); ++finite) {
    trajectory.gathered = std::max(trajectory.gathered, gather(spec, before, spread[finite]));
    const double error = estimate_error(slot, finite, trajectory);
    if (trajectory.withheld == Withheld::none && !(error < trajectory.rule.calibration->tolerance))
      trajectory.withheld = Withheld::uncertain;
    reports[finite] = {spread[finite], trajectory.gathered, float(error), step,
                       int32_t(trajectory.withheld)};
  }
  trajectory.context = history + step * spec.frame_size();
  trajectory.start += step;
  // One frame past the step shows whether it could grow. If that passed too, it may grow fast.
  if (trajectory.rule.short_windows)
    trajectory.horizon = std::min(spec.future, step == trajectory.horizon ? 2 * step : step + 1);
  return {history + context_size(), step, finite};
}

void Batch::load(const Frames& from, float* to, int count) { transfer(from, to, count, true); }

void Batch::store(const float* from, const Frames& to, int count) {
  transfer(to, const_cast<float*>(from), count, false);
}

void Batch::transfer(const Frames& theirs, float* ours, int count, bool to_ours) {
  const size_t size = count * spec.frame_size();
  if (size == 0) return;
  const auto copy = [&](void* outside) {
    copies_->copy(to_ours ? ours : outside, to_ours ? outside : ours, size * sizeof(float));
  };
  if (is_dense(theirs, spec, count)) return copy(theirs.data);
  Conversion conversion{
      theirs, ours, size, uint32_t(spec.channels.size()), uint32_t(spec.nx), uint32_t(spec.ny),
      to_ours};
  if (theirs.on_device || !engine->device->is_gpu()) return copies_->convert(conversion);

  // A GPU cannot reach the host's array, so the host converts it, in pinned memory.
  conversion.ours = staging_.get();
  const auto convert = [&] {
    for (size_t i = 0; i < size; ++i) convert_element(conversion, i);
  };
  if (to_ours) convert();
  copy(staging_.get());
  copies_->wait();
  if (!to_ours) convert();
}

void Batch::read_samples(int slot, float* to) {
  const size_t each = horizon(slot) * spec.frame_size(), size = samples * each;
  for (int sample = 0; sample < samples; ++sample)
    copies_->copy(to + sample * each, row_frame(window_, slot, sample, 0), each * sizeof(float));
  const Slot& s = slots_.get()[slot];
  float* last = staging_.get();
  copies_->copy(last, last_context_frame(window_, s, s.history), spec.frame_size() * sizeof(float));
  copies_->wait();
  for (size_t i = 0; i < size; ++i) {
    const size_t channel = i / window_.cells % spec.channels.size();
    to[i] = forecast_value(window_, s, to[i], spec.scales[channel], last,
                           uint32_t(i % spec.frame_size()));
  }
}

bool Batch::finite(const float* frames, int count) {
  const size_t size = count * spec.frame_size();
  copies_->copy(staging_.get(), frames, size * sizeof(float));
  copies_->wait();
  return std::all_of(staging_.get(), staging_.get() + size,
                     [](float v) { return std::isfinite(v); });
}

void Batch::drain() noexcept {
  for (Stream* stream : {stream_.get(), copies_.get()}) {
    try {
      Entered entered(*engine->device);
      stream->wait();
    } catch (...) {
      // The failure that led here is the one to report.
    }
  }
}

}  // namespace dro
