#include "backends/onnx_session.h"

#include <cstdlib>
#include <mutex>
#include <numeric>

namespace dro {
namespace {

void discard(void*, OrtLoggingLevel, const char*, const char*, const char*, const char*) {}

Ort::Env start_onnxruntime() {
  // Microsoft's builds report usage as they start, before any call could turn that off.
  static std::once_flag once;
  std::call_once(once, [] { setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/0); });
  Ort::Env environment(ORT_LOGGING_LEVEL_FATAL, "diffusion-rollout", discard, nullptr);
  environment.DisableTelemetryEvents();
  return environment;
}

}  // namespace

OnnxModel::OnnxModel(const EngineFile& file)
    : cache(onnx_cache(file)),
      environment_(start_onnxruntime()),
      encode_(cache.empty() ? "" : onnx_encode_pass(file)),
      denoise_(onnx_denoise_pass(file)) {}

Ort::Session OnnxModel::open(Pass pass, Ort::SessionOptions& options) const {
  // A process has one environment, which has the host's logger if the host made it first.
  options.SetLogSeverityLevel(ORT_LOGGING_LEVEL_FATAL);
  const std::string& data = pass == Pass::encode ? encode_ : denoise_;
  return {environment_, data.data(), data.size(), options};
}

OnnxDenoiser::OnnxDenoiser(const Binding& binding, const OnnxModel& model, Ort::MemoryInfo memory)
    : VelocityDenoiser(binding), model_(model), memory_(std::move(memory)) {
  for (const CacheTensor& tensor : model.cache)
    cache_.push_back(
        binding.device.allocate<float>(binding.max_rows / binding.samples * tensor.size));
}

Ports OnnxDenoiser::encode_ports(int first, int count) const {
  Ports ports;
  add_context(ports, first, count);
  ports.inputs = 1;
  add_cache(ports, first, count);
  return ports;
}

Ports OnnxDenoiser::denoise_ports(int first, int count, int frames, int stride) const {
  Ports ports;
  if (binding_.causal) {
    add_cache(ports, first / binding_.samples, (count + binding_.samples - 1) / binding_.samples);
  } else {
    add_context(ports, first, count);
  }
  Shape shape = graph_shapes(binding_.spec, count)[1];
  shape[1] = frames;
  add(ports, "x", binding_.x + size(first, stride), shape);
  add(ports, "level", level_.get(), {1});
  ports.inputs = ports.names.size();
  add(ports, "v", v_.get() + size(first, stride), shape);
  return ports;
}

void OnnxDenoiser::add(Ports& ports, const char* name, const float* data,
                       const Shape& shape) const {
  const size_t size = std::accumulate(shape.begin(), shape.end(), size_t(1), std::multiplies());
  ports.names.push_back(name);
  ports.tensors.push_back(Ort::Value::CreateTensor(memory_, const_cast<float*>(data), size,
                                                   shape.data(), shape.size()));
}

void OnnxDenoiser::add_context(Ports& ports, int first, int count) const {
  add(ports, "context", binding_.context + size(first, binding_.spec.context),
      graph_shapes(binding_.spec, count)[0]);
}

void OnnxDenoiser::add_cache(Ports& ports, int first, int count) const {
  for (size_t i = 0; i < cache_.size(); ++i) {
    const CacheTensor& tensor = model_.cache[i];
    Shape shape = tensor.shape;
    shape.insert(shape.begin(), count);
    add(ports, tensor.name.c_str(), cache_[i].get() + first * tensor.size, shape);
  }
}

}  // namespace dro
