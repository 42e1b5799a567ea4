// Saving and restoring a rollout. The format is in docs/reference/formats.md.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/rollout.h"

namespace dro {
namespace {

constexpr char kMagic[8] = {'D', 'R', 'O', 'S', 'T', 'A', 'T', 'E'};
constexpr uint32_t kStateFormat = 2;
constexpr size_t kProbeValues = 8;
constexpr int kLastSavedReason = int(Withheld::old_run);  // a later one needs a new format

// What must not change between saving and restoring.
struct Settings {
  double tau;
  int32_t fixed_step, samples, ddim_steps;
  Key key;
  uint32_t short_windows;
};

struct Header {
  char magic[8];
  uint32_t format;
  uint32_t model;  // a CRC-32 of the shapes and the normalisation
  float probe[kProbeValues];
  Settings settings;
  uint32_t start;
  float gathered;
  int32_t held, waiting, finite;
  int16_t horizon;                    // or 0 without short windows
  uint8_t withheld, awaits_hindcast;  // both 0 in format 1
};
static_assert(sizeof(Header) == 104 && sizeof(FrameReport) == 20, "the format has no padding");

template <class T>
std::string_view bytes_of(const T* values, size_t count) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

Header describe(const Batch& batch, const Trajectory& trajectory) {
  const Spec& spec = batch.spec;
  Header header{};
  std::memcpy(header.magic, kMagic, sizeof kMagic);
  header.format = kStateFormat;
  const int32_t shape[] = {spec.nx, spec.ny, spec.context, spec.future};
  header.model = crc32(bytes_of(shape, 4));
  for (const auto field : {&Channel::mean, &Channel::std}) {
    for (const Channel& c : spec.scales)
      header.model = crc32(bytes_of(&(c.*field), 1), header.model);
  }
  std::copy_n(spec.probe.begin(), std::min(spec.probe.size(), kProbeValues), header.probe);
  header.settings = {trajectory.rule.tau, trajectory.rule.fixed_step,
                     batch.samples,       batch.ddim_steps,
                     trajectory.key,      trajectory.rule.short_windows};
  return header;
}

// Exports of one checkpoint on different machines differ in the last digits of their probes.
bool same_model(const Header& a, const Header& b) {
  const auto close = [](float x, float y) { return std::abs(x - y) <= 1e-3f * (1 + std::abs(x)); };
  return a.model == b.model && std::equal(a.probe, a.probe + kProbeValues, b.probe, close);
}

size_t frames_offset(const Spec& spec) {
  return sizeof(Header) + spec.future * sizeof(FrameReport);
}

}  // namespace

size_t Rollout::state_size() const {
  const Spec& spec = batch->spec;
  return frames_offset(spec) + (spec.context + spec.future) * spec.frame_size() * sizeof(float) +
         sizeof(uint32_t);
}

void Rollout::save(char* state) {
  const Spec& spec = batch->spec;
  const size_t covered = state_size() - sizeof(uint32_t), frame = spec.frame_size();
  Header header = describe(*batch, trajectory_);
  header.start = trajectory_.start;
  header.gathered = trajectory_.gathered;
  header.held = held_;
  header.waiting = waiting_.count;
  header.finite = waiting_.finite;
  if (trajectory_.rule.short_windows) header.horizon = int16_t(trajectory_.horizon);
  header.withheld = uint8_t(trajectory_.withheld);
  header.awaits_hindcast = trajectory_.awaits_hindcast();
  std::memset(state, 0, covered);
  std::memcpy(state, &header, sizeof header);
  std::memcpy(state + sizeof header, reports(), waiting_.finite * sizeof(FrameReport));
  if (held_ > 0) {
    Entered entered(*batch->engine->device);
    const size_t missing = (spec.context - held_) * frame;
    batch->copies().copy(state + frames_offset(spec) + missing * sizeof(float), past_ + missing,
                         (held_ + waiting_.finite) * frame * sizeof(float));
    batch->copies().wait();
  }
  const uint32_t checksum = crc32({state, covered});
  std::memcpy(state + covered, &checksum, sizeof checksum);
}

void Rollout::restore(const char* state, size_t size) {
  const Spec& spec = batch->spec;
  Header saved;
  uint32_t checksum;
  if (size < sizeof saved + sizeof checksum || std::memcmp(state, kMagic, sizeof kMagic) != 0) {
    fail(Fault::input, "this is not a saved rollout, or it is truncated");
  }
  const size_t covered = size - sizeof checksum;
  std::memcpy(&saved, state, sizeof saved);
  std::memcpy(&checksum, state + covered, sizeof checksum);
  if (saved.format != 1 && saved.format != kStateFormat) {
    fail(Fault::input, "the saved rollout has format ", saved.format,
         ", and this release reads 1 to ", kStateFormat, "; upgrade diffusion-rollout");
  }
  if (crc32({state, covered}) != checksum)
    fail(Fault::input, "the saved rollout is truncated or damaged");
  const Header ours = describe(*batch, trajectory_);
  if (size != state_size() || !same_model(saved, ours))
    fail(Fault::input, "the rollout was saved with another model");
  if (const Settings& s = saved.settings; bytes_of(&s, 1) != bytes_of(&ours.settings, 1)) {
    fail(Fault::input, "the rollout was saved with another seed, id or settings: samples ",
         s.samples, ", DDIM steps ", s.ddim_steps, ", step ", s.fixed_step, ", tau ", s.tau,
         ", short windows ", s.short_windows ? "on" : "off");
  }
  const int horizon = saved.settings.short_windows ? saved.horizon : trajectory_.rule.horizon;
  const auto unknown_reason = [&](int index) {
    FrameReport report;
    std::memcpy(&report, state + sizeof saved + index * sizeof report, sizeof report);
    return report.withheld < 0 || report.withheld > kLastSavedReason;
  };
  bool damaged = saved.withheld > kLastSavedReason || (saved.awaits_hindcast && saved.waiting);
  for (int index = 0; index < spec.future; ++index) damaged |= unknown_reason(index);
  if (damaged || horizon < 1 || horizon > spec.future || saved.held < 0 ||
      saved.held > spec.context || saved.finite < 0 || saved.finite > saved.waiting ||
      saved.waiting > (saved.held == spec.context ? spec.future : 0)) {
    fail(Fault::input, "the saved rollout is damaged");
  }

  Entered entered(*batch->engine->device);
  batch->copies().copy(own_.get(), state + frames_offset(spec), covered - frames_offset(spec));
  batch->copies().wait();
  std::memcpy(reports_.data(), state + sizeof saved, spec.future * sizeof(FrameReport));
  past_ = own_.get();
  held_ = saved.held;
  waiting_ = {saved.waiting, saved.finite, 0};
  trajectory_.start = saved.start;
  trajectory_.observe();
  const bool from_real_frames =
      saved.format == 1 ? saved.gathered == 0 && saved.waiting == 0 : saved.awaits_hindcast;
  if (!from_real_frames) {
    trajectory_.gathered = saved.gathered;
    trajectory_.hindcast_order = -1;
    if (saved.withheld) trajectory_.withheld = Withheld(saved.withheld);
    if (saved.format == 1) {
      trajectory_.withhold(Withheld::old_run);
      for (int index = 0; index < saved.finite; ++index) {
        reports_[index].withheld = int32_t(trajectory_.withheld);
        reports_[index].error_estimate = NAN;
      }
    }
  }
  trajectory_.horizon = horizon;
  trajectory_.context = past_ + saved.waiting * spec.frame_size();
}

}  // namespace dro
