/* Arrays on the GPU, the caller's stream, and the caller's context. */
#include <cuda.h>
#include <dlfcn.h>

#include "layouts.h"

/* The driver is loaded as the test runs, since a machine may have none. */
#define QUOTE(name) #name
#define CUDA(name, ...) \
  CHECK((__extension__(__typeof__(&name)) dlsym(driver, QUOTE(name)))(__VA_ARGS__) == CUDA_SUCCESS)

static void* driver;
static CUstream stream;
static CUdeviceptr on_gpu;
static Room* pinned; /* three of them */

static void copy(CUdeviceptr to, CUdeviceptr from) {
  CUDA(cuMemcpyAsync, to, from, sizeof(Room), stream);
}

/* The test never waits for its copies before a call: the library must. */
static void in_and_out(dro_rollout* rollout, const Layout* layout, int32_t type,
                       const Room* expected) {
  dro_array array = describe(layout, type, (void*)on_gpu);
  REFUSED(dro_rollout_set_context(rollout, &array), "not marked DRO_DEVICE");
  array.memory = DRO_DEVICE;
  array.stream = stream;
  pinned[0] = lay_out(layout, type, real(0));
  pinned[1] = lay_out(layout, type, NULL);
  copy(on_gpu, (CUdeviceptr)&pinned[0]);
  OK(dro_rollout_set_context(rollout, &array));
  copy(on_gpu, (CUdeviceptr)&pinned[1]);
  OK(dro_rollout_advance(rollout, DRO_ALL_FRAMES, &array, NULL, NULL));
  copy((CUdeviceptr)&pinned[2], on_gpu);
  CUDA(cuStreamSynchronize, stream);
  CHECK(memcmp(&pinned[2], expected, sizeof(Room)) == 0);
}

static void check_current(CUcontext expected) {
  CUcontext current;
  CUDA(cuCtxGetCurrent, &current);
  CHECK(current == expected);
}

static void the_context_is_left_as_found(CUcontext found) {
  dro_engine_close(engine);
  check_current(found);
  engine = open_edited("", "", 1);
  check_current(found);
  dro_rollout* rollout = start(NULL);
  next(rollout, 1);
  const State state = save(rollout);
  OK(dro_rollout_restore(rollout, &state, sizeof state));
  check_current(found);
  dro_array array = dense(real(0), 1);
  array.memory = DRO_DEVICE;
  REFUSED(dro_rollout_push(rollout, &array), "GPU");
  dro_rollout_destroy(rollout);
  check_current(found);
}

void run_tests(void) {
  CHECK(driver = dlopen("libcuda.so.1", RTLD_NOW));
  the_context_is_left_as_found(NULL);

  CUdevice gpu;
  CUcontext context;
  CUDA(cuDeviceGet, &gpu, device);
  CUDA(cuDevicePrimaryCtxRetain, &context, gpu);
  CUDA(cuCtxPushCurrent, context);
  the_context_is_left_as_found(context);

  CUDA(cuMemAlloc, &on_gpu, sizeof(Room));
  CUDA(cuMemAllocHost, (void**)&pinned, 3 * sizeof(Room));
  CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  for_each_layout(in_and_out);
  CUDA(cuStreamDestroy, stream);
  stream = NULL; /* the default stream */
  for_each_layout(in_and_out);
  CUDA(cuMemFreeHost, pinned);
  CUDA(cuMemFree, on_gpu);
}
