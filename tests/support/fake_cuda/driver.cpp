// A stand-in for libcuda.so.1, so that the core's GPU path runs where there is no GPU.
//
// It is stricter than a real driver. Work runs only when a stream is waited for, the host cannot
// touch device memory, and new memory holds NaN. It refuses code that a driver of its version or a
// GPU of its capability would. Our CUDA kernels run from their own source, a thread at a time,
// unless `fake_hook_all` is set. Any other kernel goes to the hooks. It says nothing of speed.
#undef _FORTIFY_SOURCE  // whose longjmp refuses to change stacks
#include <cuda.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace {

struct Index {
  unsigned x, y, z;
} blockIdx, blockDim, threadIdx;

// Each thread of a block is a fiber. They take turns by _longjmp, since swapcontext makes a system
// call each time.
jmp_buf scheduler, fibers[1024];

void __syncthreads() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

}  // namespace

#undef __global__
#undef __device__
#undef __shared__
#undef __launch_bounds__
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#include "device/window_kernels.cu"

using Work = std::function<void()>;
// Copies a launch's arguments, and returns a number for it.
using Bind = int (*)(const char* image, size_t image_size, const char* symbol,
                     const unsigned* sizes, void** arguments);
// Runs such a launch, and returns what went wrong or null.
using Run = const char* (*)(int launch);

struct CUgraph_st {
  std::vector<Work> work;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st {
  std::deque<Work> work;
  CUgraph_st* capture = nullptr;
};
struct CUevent_st {
  CUstream stream;
};
struct CUfunc_st {
  std::string symbol;
  const std::string* image;
  bool ours;
  int shared_limit = 48 << 10;
};
struct CUmod_st {
  std::string image;
  std::map<std::string, CUfunc_st> functions;
};

extern "C" {
int fake_capability = 90, fake_version = 99000, fake_eager = 0, fake_hook_all = 0;
int fake_graph_launches = 0, fake_launches = 0, fake_allocations = 0, fake_live = 0, fake_depth = 0;
size_t fake_memory = size_t(1) << 30;
Bind fake_bind = nullptr;
Run fake_run = nullptr;
}

namespace {

constexpr size_t kArena = size_t(1) << 36;
char* const arena = static_cast<char*>(
    mmap(nullptr, kArena, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t used = 0;
std::map<const char*, size_t> blocks, pinned;
std::map<const char*, size_t> uploads;  // the hash of what a block was first filled with
CUstream_st legacy;
thread_local int depth = 0;
std::string failure, reported;  // a kernel's, before and after the wait that returns it

CUstream real(CUstream stream) { return uintptr_t(stream) <= 2 ? &legacy : stream; }
bool on_device(const char* p) { return p >= arena && p < arena + kArena; }

bool inside(const std::map<const char*, size_t>& ranges, const char* p, size_t bytes) {
  auto after = ranges.upper_bound(p);
  return after != ranges.begin() && p + bytes <= std::prev(after)->first + std::prev(after)->second;
}

void unlock(int access) {
  for (const auto& [start, bytes] : blocks) mprotect(const_cast<char*>(start), bytes, access);
}

void drain(CUstream stream) {
  while (!stream->work.empty()) {
    const Work work = std::move(stream->work.front());
    stream->work.pop_front();
    unlock(PROT_READ | PROT_WRITE);
    work();
  }
  unlock(PROT_NONE);
}

CUresult enqueue(CUstream stream, Work work) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  stream = real(stream);
  if (stream->capture) {
    stream->capture->work.push_back(work);
  } else {
    stream->work.push_back(work);
    if (fake_eager) drain(stream);
  }
  return CUDA_SUCCESS;
}

const Work* fiber_work;
unsigned finished_threads;

// A fiber runs its thread of one block after another.
void fiber_main() {
  for (;;) {
    (*fiber_work)();
    ++finished_threads;
    __syncthreads();
  }
}

// Runs a thread up to its next barrier. Its fiber is made on first use.
void resume(unsigned thread) {
  constexpr size_t kStack = 1 << 15;
  static std::vector<char> stacks[std::size(fibers)];
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (!stacks[thread].empty()) _longjmp(fibers[thread], 1);
  stacks[thread].resize(kStack);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[thread].data(), 0, kStack};
  start.uc_link = nullptr;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

// Runs a block's threads in turn up to each barrier, last thread first.
void run_block_with_barriers(const Work& thread) {
  fiber_work = &thread;
  for (finished_threads = 0; !finished_threads;) {
    for (unsigned i = blockDim.x; i-- > 0;) resume(i);
  }
  if (finished_threads != blockDim.x) failure = "some threads of a block missed a barrier";
}

template <class... Types, size_t... I>
Work with_arguments(void (*kernel)(Types...), void** arguments, std::index_sequence<I...>) {
  return std::bind(kernel, *static_cast<Types*>(arguments[I])...);
}

template <class... Types>
Work over_grid(void (*kernel)(Types...), CUlaunchConfig c, void** arguments,
               bool barriers = false) {
  return [=, thread = with_arguments(kernel, arguments, std::index_sequence_for<Types...>())] {
    blockDim = {c.blockDimX, 1, 1};
    for (unsigned i = 0; i < c.gridDimX * c.gridDimY * c.gridDimZ; ++i) {
      blockIdx = {i % c.gridDimX, i / c.gridDimX % c.gridDimY, i / c.gridDimX / c.gridDimY};
      if (barriers) {
        run_block_with_barriers(thread);
      } else {
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) thread();
      }
    }
  };
}

Work through_hooks(CUfunction function, CUlaunchConfig c, void** arguments) {
  const unsigned sizes[] = {c.gridDimX,  c.gridDimY,       c.gridDimZ,
                            c.blockDimX, c.sharedMemBytes, c.numAttrs};
  const int launch = fake_bind(function->image->data(), function->image->size(),
                               function->symbol.c_str(), sizes, arguments);
  return [launch] {
    if (!failure.empty()) return;
    if (const char* text = fake_run(launch)) failure = text;
  };
}

template <class T>
T read_at(const char* bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes + offset, sizeof value);
  return value;
}

CUresult read_cubin(const char* bytes, std::string& image) {
  image.assign(bytes, read_at<uint64_t>(bytes, 0x20) + 56 * read_at<uint16_t>(bytes, 0x38));
  const int arch = uint8_t(bytes[bytes[8] < 8 ? 0x30 : 0x31]);  // the flags, by ABI version
  if (fake_version < 13000 && image.find("release 13.") != image.npos)
    return CUDA_ERROR_INVALID_IMAGE;
  const bool suits = arch / 10 == fake_capability / 10 && arch <= fake_capability;
  return suits ? CUDA_SUCCESS : CUDA_ERROR_NO_BINARY_FOR_GPU;
}

CUresult read_ptx(const char* text, std::string& image) {
  image = text;
  int major = 0, minor = 0, arch = 0;
  char only = 0;  // as in sm_90a
  const char* version = std::strstr(text, ".version");
  if (!version ||
      std::sscanf(version, ".version %d.%d .target sm_%d%c", &major, &minor, &arch, &only) < 2)
    return CUDA_ERROR_INVALID_IMAGE;
  // PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0.
  if (1000 * (major + 4) + 10 * minor > fake_version) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  const bool suits = only == 'a' ? arch == fake_capability : arch <= fake_capability;
  return suits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_PTX;
}

template <class Handle>
CUresult create(Handle** made, Handle value = {}) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  *made = new Handle(std::move(value));
  return ++fake_live, CUDA_SUCCESS;
}

template <class Handle>
CUresult destroy(Handle* handle) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  delete handle;
  return --fake_live, CUDA_SUCCESS;
}

}  // namespace

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult result, const char** text) {
  return *text = result == CUDA_ERROR_LAUNCH_FAILED ? reported.c_str() : "fake", CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) { return *version = fake_version, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return snprintf(name, size, "emulated GPU"), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? fake_capability / 10
                                                                     : fake_capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return *context = CUcontext(&legacy), CUDA_SUCCESS;
}
CUresult cuCtxPushCurrent(CUcontext) { return fake_depth = ++depth, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) { return fake_depth = --depth, CUDA_SUCCESS; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = depth ? CUcontext(&legacy) : nullptr, CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *free = *total = fake_memory;
  for (const auto& block : blocks) *free -= block.second;
  return depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuMemAlloc(CUdeviceptr* pointer, size_t bytes) {
  size_t free, total;
  if (const CUresult result = cuMemGetInfo(&free, &total)) return result;
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (bytes > free) return CUDA_ERROR_OUT_OF_MEMORY;
  char* start = arena + used;
  used += (bytes / 4096 + 2) * 4096;  // with a page between blocks that is never unlocked
  mprotect(start, bytes, PROT_READ | PROT_WRITE);
  std::memset(start, 0xFF, bytes);
  mprotect(start, bytes, PROT_NONE);
  blocks[start] = bytes;
  *pointer = CUdeviceptr(start);
  return ++fake_allocations, ++fake_live, CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  mprotect(reinterpret_cast<char*>(pointer), blocks.at(reinterpret_cast<char*>(pointer)),
           PROT_NONE);
  blocks.erase(reinterpret_cast<char*>(pointer));
  uploads.erase(reinterpret_cast<char*>(pointer));
  return --fake_live, CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void** pointer, size_t bytes) {
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  pinned[static_cast<char*>(*pointer = std::memset(new char[bytes], 0xFF, bytes))] = bytes;
  return ++fake_allocations, ++fake_live, CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* pointer) {
  pinned.erase(static_cast<char*>(pointer));
  delete[] static_cast<char*>(pointer);
  return --fake_live, CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream stream) {
  char *to = reinterpret_cast<char*>(destination), *from = reinterpret_cast<char*>(source);
  for (const char* p : {to, from}) {
    if (on_device(p) ? !inside(blocks, p, bytes)
                     : real(stream)->capture && !inside(pinned, p, bytes)) {
      return CUDA_ERROR_INVALID_VALUE;
    }
  }
  if (to < from + bytes && from < to + bytes) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=] {
    std::memcpy(to, from, bytes);
    if (!on_device(from) && blocks.count(to) && blocks[to] == bytes)
      uploads.emplace(to, std::hash<std::string_view>()({from, bytes}));
  });
}

// Whether a block still holds what its first whole copy from the host gave it, as weights do.
extern "C" int fake_is_as_uploaded(char* start) {
  return uploads.count(start) &&
         uploads[start] == std::hash<std::string_view>()({start, blocks.at(start)});
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned bits, size_t count, CUstream stream) {
  if (!inside(blocks, reinterpret_cast<char*>(to), 4 * count)) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=] { std::fill_n(reinterpret_cast<unsigned*>(to), count, bits); });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (!inside(blocks, reinterpret_cast<char*>(pointer), 1)) return CUDA_ERROR_INVALID_VALUE;
  *static_cast<int*>(value) = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr pointer) {
  for (const auto* ranges : {&blocks, &pinned}) {
    if (!inside(*ranges, reinterpret_cast<char*>(pointer), 1)) continue;
    const auto found = std::prev(ranges->upper_bound(reinterpret_cast<char*>(pointer)));
    return *start = CUdeviceptr(found->first), *bytes = found->second, CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return create(stream); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }

CUresult cuStreamSynchronize(CUstream stream) {
  if (real(stream)->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  drain(real(stream));
  if (!failure.empty()) return reported = std::exchange(failure, ""), CUDA_ERROR_LAUNCH_FAILED;
  return depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return create(event); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return event->stream = real(stream), CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return enqueue(stream, [other = event->stream] { drain(other); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return stream->capture ? CUDA_ERROR_ILLEGAL_STATE : create(&stream->capture);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = stream->capture;
  stream->capture = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long) {
  return create(made, {*graph});
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph); }

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  ++fake_graph_launches;
  return enqueue(stream, [graph] {
    for (const Work& work : graph->work) work();
  });
}

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  const char* bytes = static_cast<const char*>(data);
  std::string image;
  const CUresult result = (std::strncmp(bytes, "\177ELF", 4) ? read_ptx : read_cubin)(bytes, image);
  return result ? result : create(module, {image, {}});
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* symbol) {
  const bool ours = module->image.find("begin_window") != std::string::npos;
  if (!ours && module->image.find(symbol) == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  const CUfunc_st found{symbol, &module->image, ours};
  *function = &module->functions.try_emplace(symbol, found).first->second;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int value) {
  const std::map<int, int> larger = {{80, 163}, {87, 163}, {90, 227}, {100, 227}, {110, 227}};
  const int limit = (larger.count(fake_capability) ? larger.at(fake_capability) : 99) << 10;
  if (value > limit) return CUDA_ERROR_INVALID_VALUE;
  return function->shared_limit = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  const CUlaunchConfig c = *config;
  if (!c.gridDimX || !c.gridDimY || !c.gridDimZ || c.gridDimY > 65535 || c.blockDimX > 1024 ||
      int(c.sharedMemBytes) > function->shared_limit || (c.numAttrs && fake_capability < 90)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (c.numAttrs && real(c.hStream)->capture && fake_version < 12030)
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++fake_launches;
  const std::string& name = function->symbol;
  if (!function->ours || fake_hook_all)
    return enqueue(c.hStream, through_hooks(function, c, arguments));
  if (name == "begin_window") return enqueue(c.hStream, over_grid(begin_window, c, arguments));
  if (name == "update") return enqueue(c.hStream, over_grid(update, c, arguments));
  if (name == "measure_spread")
    return enqueue(c.hStream, over_grid(measure_spread, c, arguments, true));
  if (name == "advance_window") return enqueue(c.hStream, over_grid(advance_window, c, arguments));
  if (name == "convert") return enqueue(c.hStream, over_grid(convert, c, arguments));
  return CUDA_ERROR_NOT_FOUND;
}
