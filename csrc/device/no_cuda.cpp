// Stands in for the CUDA sources where there is no CUDA compiler.
#include "backends/backend.h"
#include "core/error.h"

namespace dro {

[[noreturn]] static void refuse() {
  fail(Fault::device,
       "this build has no GPU support; build it again with nvcc 12.3 or later on the PATH");
}

bool has_gpu() { return false; }
std::shared_ptr<Device> open_gpu(int) { refuse(); }
std::shared_ptr<Backend> load_kernels(const EngineFile&, std::shared_ptr<Device>) { refuse(); }

}  // namespace dro
