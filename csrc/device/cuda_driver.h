// The CUDA driver, loaded on first use, so that the library itself loads on any machine.
#pragma once

#include <cuda.h>

#include "device/device.h"

namespace dro {

// clang-format off
#define DRO_DRIVER_FUNCTIONS(X) \
  X(cuInit) X(cuGetErrorString) X(cuDriverGetVersion) \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) \
  X(cuDevicePrimaryCtxRetain) X(cuCtxPushCurrent) X(cuCtxPopCurrent) \
  X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) X(cuMemAllocHost) X(cuMemFreeHost) \
  X(cuMemcpyAsync) X(cuMemsetD32Async) X(cuPointerGetAttribute) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent) \
  X(cuEventCreate) X(cuEventDestroy) X(cuEventRecord) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags) \
  X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute) \
  X(cuLaunchKernelEx)
// clang-format on

constexpr char kDriverNeeded[] = "install driver 525 or later, which supports CUDA 12";

struct Driver {
#define DRO_DECLARE(name) decltype(&::name) name;
  DRO_DRIVER_FUNCTIONS(DRO_DECLARE)
#undef DRO_DECLARE
};

const Driver& driver();

// Throws unless `result` is success. `action` completes "CUDA could not ...".
void check(CUresult result, const char* action, const char* remedy = nullptr);

// The newest CUDA that the driver supports, such as 12040 for 12.4.
int driver_version();

// `image` is a cubin, or PTX that ends in a zero.
CUmodule load_module(const void* image, const char* remedy = nullptr);
CUfunction find_kernel(CUmodule module, const char* symbol);

struct LaunchShape {
  unsigned x, y, z, threads, shared = 0;
  bool overlap = false;  // programmatic dependent launch
};

void launch(CUfunction function, const LaunchShape& shape, void* stream, void** arguments);

}  // namespace dro
