#include "device/cuda_driver.h"

#include <dlfcn.h>

#include "core/error.h"

// cuda.h renames some functions with macros, so a name is expanded before it is quoted.
#define DRO_QUOTE(name) #name

namespace dro {
namespace {

template <class Function>
void find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (!function)
    fail(Fault::device, "the NVIDIA driver is too old, and has no ", symbol, "; ", kDriverNeeded);
}

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    fail(Fault::device,
         "no NVIDIA driver was found (libcuda.so.1); without a GPU, run a dit.onnx engine on the "
         "CPU");
  }
  Driver loaded;
#define DRO_FIND(name) find(library, DRO_QUOTE(name), loaded.name);
  DRO_DRIVER_FUNCTIONS(DRO_FIND)
#undef DRO_FIND
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

void check(CUresult result, const char* action, const char* remedy) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    fail(Fault::memory, "the GPU is out of memory; use a smaller batch");
  }
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  fail(Fault::device, "CUDA could not ", action, ": ", reason ? reason : "unknown error", " (",
       int(result), ")", remedy ? "; " : "", remedy ? remedy : "");
}

int driver_version() {
  int version = 0;
  check(driver().cuDriverGetVersion(&version), "read the driver's version");
  return version;
}

CUmodule load_module(const void* image, const char* remedy) {
  CUmodule module;
  check(driver().cuModuleLoadData(&module, image), "load the kernels", remedy);
  return module;
}

CUfunction find_kernel(CUmodule module, const char* symbol) {
  CUfunction function;
  check(driver().cuModuleGetFunction(&function, module, symbol), "find a kernel");
  return function;
}

void launch(CUfunction function, const LaunchShape& shape, void* stream, void** arguments) {
  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{};
  config.gridDimX = shape.x;
  config.gridDimY = shape.y;
  config.gridDimZ = shape.z;
  config.blockDimX = shape.threads;
  config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = shape.shared;
  config.hStream = static_cast<CUstream>(stream);
  config.attrs = &overlap;
  config.numAttrs = shape.overlap;
  check(driver().cuLaunchKernelEx(&config, function, arguments, nullptr), "launch a kernel");
}

}  // namespace dro
