#include <cstring>
#include <mutex>

#include "core/error.h"
#include "device/cuda_driver.h"

// window_kernels.cu as PTX. Machine code from CUDA 13's nvcc would not load on a CUDA 12 driver.
asm(".pushsection .rodata\n.balign 64\n.hidden dro_window_kernels\n"
    "dro_window_kernels:\n.incbin \"" DRO_WINDOW_KERNELS "\"\n.byte 0\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const char dro_window_kernels[];

namespace dro {
namespace {

unsigned blocks(size_t threads) { return unsigned((threads + kThreads - 1) / kThreads); }
CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

class CudaStream final : public Stream {
 public:
  CudaStream(Device& device, CUmodule kernels) : device_(device), kernels_(kernels) {
    CUstream stream;
    check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
    stream_ = own(device, stream, driver().cuStreamDestroy);
    CUevent event;
    check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "create an event");
    event_ = own(device, event, driver().cuEventDestroy);
  }

  void* handle() const override { return stream_.get(); }
  void wait() override { check(driver().cuStreamSynchronize(stream_.get()), "finish its work"); }

  void wait_for_stream(void* other) override {
    check(driver().cuEventRecord(event_.get(), static_cast<CUstream>(other)),
          "use the caller's stream");
    check(driver().cuStreamWaitEvent(stream_.get(), event_.get(), 0), "wait for a stream");
  }

  std::function<void()> capture(std::function<void()> enqueue) override {
    // Relaxed, because a host's garbage collector may free other memory in the middle of it.
    check(driver().cuStreamBeginCapture(stream_.get(), CU_STREAM_CAPTURE_MODE_RELAXED),
          "begin a capture");
    std::exception_ptr failure;
    try {
      enqueue();
    } catch (...) {
      failure = std::current_exception();
    }
    CUgraph captured = nullptr;
    const CUresult ended = driver().cuStreamEndCapture(stream_.get(), &captured);
    const std::unique_ptr<CUgraph_st, decltype(Driver::cuGraphDestroy)> graph(
        captured, driver().cuGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(ended, "capture the window");
    CUgraphExec instance;
    check(driver().cuGraphInstantiateWithFlags(&instance, captured, 0), "instantiate the graph");
    return [instance = own(device_, instance, driver().cuGraphExecDestroy), stream = stream_] {
      check(driver().cuGraphLaunch(instance.get(), stream.get()), "launch the graph");
    };
  }

  void copy(void* to, const void* from, size_t bytes) override {
    check(driver().cuMemcpyAsync(address(to), address(from), bytes, stream_.get()), "copy");
  }

  void fill(float* to, float value, size_t size) override {
    unsigned bits;
    std::memcpy(&bits, &value, sizeof bits);
    check(driver().cuMemsetD32Async(address(to), bits, size, stream_.get()), "fill memory");
  }

  void convert(const Conversion& conversion) override {
    run(convert_, {blocks(conversion.size), 1, 1, kThreads}, conversion);
  }

  void begin_window(const Window& w, uint32_t slots) override { run(begin_, by_quad(w, slots), w); }

  void update(float* x, const float* v, float a, float b, size_t size) override {
    run(update_, {blocks(size), 1, 1, kThreads}, x, v, a, b, size);
  }

  void measure_spread(const Window& w, uint32_t slots) override {
    run(spread_, {report_size(w) - 1, slots, 1, kLanes}, w);
  }

  void advance_window(const Window& w, uint32_t slots) override {
    run(advance_, by_quad(w, slots), w);
  }

 private:
  static LaunchShape by_quad(const Window& w, uint32_t slots) {
    return {blocks((w.frame_size + 3) / 4), slots, w.context_frames + w.frames, kThreads};
  }

  template <class... Arguments>
  void run(CUfunction function, const LaunchShape& shape, Arguments... arguments) {
    void* pointers[] = {&arguments...};
    launch(function, shape, stream_.get(), pointers);
  }

  Device& device_;
  CUmodule kernels_;
  CUfunction begin_ = find_kernel(kernels_, "begin_window"),
             update_ = find_kernel(kernels_, "update"),
             spread_ = find_kernel(kernels_, "measure_spread"),
             advance_ = find_kernel(kernels_, "advance_window"),
             convert_ = find_kernel(kernels_, "convert");
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<CUevent_st> event_;
};

class Gpu final : public Device {
 public:
  explicit Gpu(int index) {
    const Driver& cuda = driver();
    check(cuda.cuInit(0), "find a GPU");
    if (const int version = driver_version(); version < 12000) {
      fail(Fault::device, "the NVIDIA driver supports CUDA ", version / 1000, " only; ",
           kDriverNeeded);
    }
    int count = 0;
    check(cuda.cuDeviceGetCount(&count), "count the GPUs");
    if (index < 0 || index >= count) {
      fail(Fault::device, "there is no cuda:", index, "; this process sees ", count, " GPU(s)");
    }
    CUdevice device;
    char text[256];
    check(cuda.cuDeviceGet(&device, index), "open the GPU");
    check(cuda.cuDeviceGetName(text, sizeof text, device), "name the GPU");
    check(cuda.cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
          "query the GPU");
    check(cuda.cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
          "query the GPU");
    if (major < 7) {
      fail(Fault::device, "the ", text, " is sm_", major, minor,
           ", and no engine runs on a GPU before sm_70; run dit.onnx on the CPU");
    }
    // Never released, as in the CUDA runtime: that would make the next engine pay for a new one.
    check(cuda.cuDevicePrimaryCtxRetain(&context_, device), "open the GPU");
    ordinal = index;
    name = text;
  }

  ~Gpu() override {
    if (!kernels_ || driver().cuCtxPushCurrent(context_) != CUDA_SUCCESS) return;
    driver().cuModuleUnload(kernels_);
    leave();
  }

  void enter() override { check(driver().cuCtxPushCurrent(context_), "enter the GPU's context"); }

  void leave() noexcept override {
    CUcontext popped;
    driver().cuCtxPopCurrent(&popped);
  }

  std::unique_ptr<Stream> make_stream() override {
    // Loading compiles them, unless they are in the driver's cache.
    const std::lock_guard lock(loading_);
    if (!kernels_) kernels_ = load_module(dro_window_kernels);
    return std::make_unique<CudaStream>(*this, kernels_);
  }

  size_t free_memory() override {
    size_t free = 0, total = 0;
    check(driver().cuMemGetInfo(&free, &total), "query the GPU's memory");
    return free;
  }

  bool can_reach(const void* pointer) override {
    return attribute(pointer, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) == ordinal;
  }

  bool is_device_only(const void* pointer) override {
    return attribute(pointer, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) == CU_MEMORYTYPE_DEVICE &&
           attribute(pointer, CU_POINTER_ATTRIBUTE_IS_MANAGED) == 0;
  }

  Buffer<void> allocate_bytes(size_t bytes, bool pinned) override {
    if (pinned) {
      void* pointer;
      check(driver().cuMemAllocHost(&pointer, bytes), "pin memory");
      return own(*this, pointer, driver().cuMemFreeHost);
    }
    CUdeviceptr pointer;
    check(driver().cuMemAlloc(&pointer, bytes), "allocate memory");
    return own(*this, reinterpret_cast<void*>(pointer),
               [](void* p) { driver().cuMemFree(address(p)); });
  }

 private:
  // -1 for memory that CUDA does not know.
  static int attribute(const void* pointer, CUpointer_attribute which) {
    int value = 0;
    return driver().cuPointerGetAttribute(&value, which, address(pointer)) == CUDA_SUCCESS ? value
                                                                                           : -1;
  }

  CUcontext context_ = nullptr;
  std::mutex loading_;
  CUmodule kernels_ = nullptr;
};

}  // namespace

std::shared_ptr<Device> open_gpu(int ordinal) { return std::make_shared<Gpu>(ordinal); }

bool has_gpu() {
  try {
    return driver().cuInit(0) == CUDA_SUCCESS;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace dro
