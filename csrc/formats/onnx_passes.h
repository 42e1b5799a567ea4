// A causal ONNX graph is cut in two at its cache (docs/reference/formats.md): `encode` runs once a
// window for each trajectory, and `denoise` once a DDIM step for each sample.
#pragma once

#include "formats/engine_file.h"

namespace dro {

struct CacheTensor {
  std::string name;
  std::vector<int64_t> shape;  // for one trajectory, without that axis
  size_t size;
};

// Empty unless the file is a causal ONNX engine whose graph names one.
std::vector<CacheTensor> onnx_cache(const EngineFile& file);

// Each is a whole ONNX model: from context to the cache, and from x, level and the cache to v.
// A graph with no cache is all second pass.
std::string onnx_encode_pass(const EngineFile& file);
std::string onnx_denoise_pass(const EngineFile& file);

}  // namespace dro
