// What ONNX Runtime's CPU and CUDA providers share.
#pragma once

#include <onnxruntime_cxx_api.h>

#include "backends/onnx_graph.h"
#include "formats/onnx_passes.h"

namespace dro {

// Runs `call`, and reports ONNX Runtime's failure as the engine's.
template <class Call>
auto with_onnxruntime(Call call) {
  try {
    return call();
  } catch (const Ort::Exception& error) {
    fail(Fault::engine, "ONNX Runtime cannot run the graph: ", error.what());
  }
}

enum class Pass { encode, denoise };

// A graph from which sessions are made, and which must outlive them. They log and report nothing.
class OnnxModel {
 public:
  explicit OnnxModel(const EngineFile& file);
  Ort::Session open(Pass pass, Ort::SessionOptions& options) const;

  const std::vector<CacheTensor> cache;  // empty if the graph has no encode pass

 private:
  const Ort::Env environment_;
  const std::string encode_, denoise_;
};

// The tensors of one call, over memory that is not theirs. The inputs come first.
struct CallTensors {
  std::vector<const char*> names;
  std::vector<Ort::Value> tensors;
  size_t inputs = 0;
};

class OnnxDenoiser : public VelocityDenoiser {
 protected:
  OnnxDenoiser(const Binding& binding, const OnnxModel& model, Ort::MemoryInfo memory);

  // For `count` trajectories from `first` on.
  CallTensors encode_tensors(int first, int count) const;
  // For the first `frames` of `count` rows from `first` on, where each row of x has `stride`
  // frames.
  CallTensors denoise_tensors(int first, int count, int frames, int stride) const;

 private:
  void add(CallTensors& call, const char* name, const float* data, const Shape& shape) const;
  void add_context(CallTensors& call, int first, int count) const;
  void add_cache(CallTensors& call, int first, int count) const;

  const OnnxModel& model_;
  const Ort::MemoryInfo memory_;
  std::vector<Buffer<float>> cache_;
};

}  // namespace dro
