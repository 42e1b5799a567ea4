#include "core/engine.h"

#include <algorithm>
#include <cmath>

namespace dro {

std::vector<float> probe_input(size_t size) {
  std::vector<float> values(size + 3);
  for (size_t i = 0; i < size; i += 4) normal_quad({0, 0}, 0, 0, 0, uint32_t(i / 4), &values[i]);
  values.resize(size);
  return values;
}

Engine::Engine(const EngineFile& file, std::shared_ptr<Device> device,
               std::shared_ptr<Backend> backend)
    : spec(file.spec), device(std::move(device)), backend(std::move(backend)) {
  if (this->backend->causal && !spec.causal)
    fail(Fault::engine, "the back end is for causal engines, and ", file.path, " is not one");
  if (!spec.probe.empty()) file.blame([&] { check_probe(); });
}

void Engine::check_probe() const {
  const size_t context_size = spec.context * spec.frame_size();
  std::vector<float> v(spec.future * spec.frame_size());
  const std::vector<float> input = probe_input(context_size + v.size());
  denoise(input.data(), input.data() + context_size, kProbeLevel, 1, 1, spec.future, v.data());
  double error = 0, size = 0;
  for (size_t i = 0; i < spec.probe.size(); ++i) {
    error += std::pow(v[probe_index(i, v.size())] - spec.probe[i], 2) / spec.probe.size();
    size += std::pow(spec.probe[i], 2) / spec.probe.size();
  }
  if (!(std::sqrt(error) <= 0.05 * std::sqrt(size) + 1e-3)) {
    fail(Fault::engine, "on a test input, its output differs from the PyTorch model's by ",
         std::sqrt(error), " on values of size ", std::sqrt(size),
         "; export it again, or use another back end");
  }
}

void Engine::denoise(const float* context, const float* x, float level, int trajectories,
                     int samples, int frames, float* v) const {
  check_range("the number of rows", int64_t(trajectories) * samples, 1, spec.max_rows);
  check_range("the number of frames in x", frames, spec.causal ? 1 : spec.future, spec.future);
  Entered entered(*device);
  const int rows = trajectories * samples, copies = backend->causal ? 1 : samples;
  const size_t context_size = spec.frame_size() * spec.context;
  // A back end may take whole windows of a causal model, whose frames ignore any later ones.
  const int computed = backend->causal ? frames : spec.future;
  const size_t given = spec.frame_size() * frames, stride = spec.frame_size() * computed;
  const auto stream = device->make_stream();
  const auto our_context = device->allocate<float>(trajectories * copies * context_size);
  const auto our_x = device->allocate<float>(rows * spec.frame_size() * spec.future);
  const std::vector<int32_t> horizons(trajectories, computed);
  const auto denoiser =
      backend->bind({*device, *stream, spec, our_context.get(), our_x.get(), horizons.data(), rows,
                     samples, std::vector{level, 0.f}, backend->capturable, backend->causal});
  for (int i = 0; i < trajectories * copies; ++i) {
    stream->copy(our_context.get() + i * context_size, context + i / copies * context_size,
                 context_size * sizeof(float));
  }
  if (computed > frames) stream->fill(our_x.get(), 0, rows * stride);
  for (int row = 0; row < rows; ++row)
    stream->copy(our_x.get() + row * stride, x + row * given, given * sizeof(float));
  denoiser->prepare(rows);
  denoiser->ddim_step(rows, computed, 0, 0, 1);
  for (int row = 0; row < rows; ++row)
    stream->copy(v + row * given, our_x.get() + row * stride, given * sizeof(float));
  stream->wait();
}

StepRule Engine::step_rule(std::optional<double> tau, std::optional<int64_t> step,
                           std::optional<int64_t> ddim_steps,
                           std::optional<bool> short_windows) const {
  if (tau && step)
    fail(Fault::input,
         "give tau or step, not both: tau chooses each step's size, and step fixes it");
  if (tau && !(*tau >= 0)) fail(Fault::input, "tau must be 0 or more, not ", *tau);
  if (step) check_range("step", *step, 1, spec.future);
  if (ddim_steps) check_range("ddim_steps", *ddim_steps, 1, kMaxDdimSteps);
  StepRule rule;
  rule.ddim_steps = int(ddim_steps.value_or(spec.ddim_steps));
  if (spec.ddim_steps_fixed && rule.ddim_steps != spec.ddim_steps) {
    fail(Fault::input, "this engine was made for ", spec.ddim_steps,
         " DDIM step(s) and cannot take ", rule.ddim_steps,
         "; leave ddim_steps at its default, or use another engine");
  }
  if (short_windows.value_or(false) && !spec.causal) {
    fail(Fault::input,
         "short windows need a causal engine, and this one predicts whole windows; leave them off, "
         "or export a model that was trained with --mask causal");
  }
  rule.calibration = spec.calibration(rule.ddim_steps);
  if (!tau && !step && rule.calibration && rule.calibration->step) step = rule.calibration->step;
  if (tau || (!step && rule.calibration)) {
    rule.tau = tau ? *tau : rule.calibration->tau;
    rule.short_windows =
        spec.causal && short_windows.value_or(rule.calibration && rule.calibration->short_windows);
  } else {
    rule.fixed_step = int(step.value_or(spec.future));
  }
  rule.horizon = spec.causal && rule.fixed_step ? rule.fixed_step : spec.future;
  return rule;
}

void Engine::check_samples(int samples) const {
  check_range("samples", samples, 2, std::min(kMaxSamples, spec.max_rows - spec.central));
}

int Engine::largest_batch(int samples) const {
  check_samples(samples);
  Entered entered(*device);
  const int rows = spec.rows_per_trajectory(samples);
  // Each row has its context, x and v. Each trajectory has a start and two histories.
  const size_t frames =
      rows * (spec.context + 2 * spec.future) + 3 * spec.context + 2 * spec.future;
  const size_t bytes = frames * spec.frame_size() * sizeof(float) + rows * backend->row_bytes;
  return int(std::min<size_t>(device->free_memory() / 10 * 9 / bytes, spec.max_rows / rows));
}

}  // namespace dro
