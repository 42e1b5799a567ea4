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

CallTensors OnnxDenoiser::encode_tensors(int first, int count) const {
  CallTensors call;
  add_context(call, first, count);
  call.inputs = 1;
  add_cache(call, first, count);
  return call;
}

CallTensors OnnxDenoiser::denoise_tensors(int first, int count, int frames, int stride) const {
  CallTensors call;
  if (binding_.causal) {
    add_cache(call, first / binding_.samples, (count + binding_.samples - 1) / binding_.samples);
  } else {
    add_context(call, first, count);
  }
  Shape shape = graph_shapes(binding_.spec, count)[1];
  shape[1] = frames;
  add(call, "x", binding_.x + size(first, stride), shape);
  add(call, "level", level_.get(), {1});
  call.inputs = call.names.size();
  add(call, "v", v_.get() + size(first, stride), shape);
  return call;
}

void OnnxDenoiser::add(CallTensors& call, const char* name, const float* data,
                       const Shape& shape) const {
  const size_t size = std::accumulate(shape.begin(), shape.end(), size_t(1), std::multiplies());
  call.names.push_back(name);
  call.tensors.push_back(Ort::Value::CreateTensor(memory_, const_cast<float*>(data), size,
                                                  shape.data(), shape.size()));
}

void OnnxDenoiser::add_context(CallTensors& call, int first, int count) const {
  add(call, "context", binding_.context + size(first, binding_.spec.context),
      graph_shapes(binding_.spec, count)[0]);
}

void OnnxDenoiser::add_cache(CallTensors& call, int first, int count) const {
  for (size_t i = 0; i < cache_.size(); ++i) {
    const CacheTensor& tensor = model_.cache[i];
    Shape shape = tensor.shape;
    shape.insert(shape.begin(), count);
    add(call, tensor.name.c_str(), cache_[i].get() + first * tensor.size, shape);
  }
}

}  // namespace dro
