// The back ends of the C library that need another library. CMake compiles in those it finds.
#pragma once

#include "backends/backend.h"

namespace dro {

std::shared_ptr<Backend> load_onnx_cpu(const EngineFile& file, int threads);
std::shared_ptr<Backend> load_onnx_cuda(const EngineFile& file);
std::shared_ptr<Backend> load_plan(const EngineFile& file, std::shared_ptr<Device> device);

}  // namespace dro
