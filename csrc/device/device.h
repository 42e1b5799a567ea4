// What the core needs of the CPU or of a GPU.
#pragma once

#include <unistd.h>

#include <functional>
#include <memory>
#include <string>

#include "core/error.h"
#include "core/frames.h"
#include "core/window.h"

namespace dro {

template <class T>
using Buffer = std::shared_ptr<T>;

// Work that runs in order. On the CPU each call is finished when it returns.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void* handle() const = 0;
  virtual void wait() = 0;
  // Orders later work after all that another CUDA stream holds now.
  virtual void wait_for_stream(void* other) = 0;
  // Returns a function that repeats what `enqueue` does: on a GPU, as one graph launch.
  virtual std::function<void()> capture(std::function<void()> enqueue) = 0;

  // Runs host tasks 0 to count - 1: on the CPU, side by side on the device's threads.
  virtual void parallel_for(int count, const std::function<void(int)>& task) {
    for (int i = 0; i < count; ++i) task(i);
  }

  // Either side may be in host memory.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void fill(float* to, float value, size_t size) = 0;
  virtual void convert(const Conversion& conversion) = 0;

  virtual void begin_window(const Window& window, uint32_t slots) = 0;
  virtual void update(float* x, const float* v, float a, float b, size_t size) = 0;
  virtual void measure_spread(const Window& window, uint32_t slots) = 0;
  virtual void advance_window(const Window& window, uint32_t slots) = 0;
};

// Every call on a device or its streams is made between `enter` and `leave`.
class Device : public std::enable_shared_from_this<Device> {
 public:
  virtual ~Device() = default;
  // Makes a GPU's primary context current, or has the CPU flush subnormals, which are very slow.
  virtual void enter() = 0;
  // Restores this thread to what it was.
  virtual void leave() noexcept = 0;

  virtual std::unique_ptr<Stream> make_stream() = 0;
  virtual size_t free_memory() = 0;
  // Whether this is a GPU whose kernels can reach the address.
  virtual bool can_reach(const void*) { return false; }
  // Whether the address is in a GPU's memory, where the host cannot reach it.
  virtual bool is_device_only(const void*) { return false; }
  // Aligned to 256 bytes. Pinned memory is the host's, in a form that a graph can copy.
  virtual Buffer<void> allocate_bytes(size_t bytes, bool pinned) = 0;

  template <class T>
  Buffer<T> allocate(size_t size, bool pinned = false) {
    return std::static_pointer_cast<T>(allocate_bytes((size ? size : 1) * sizeof(T), pinned));
  }

  bool is_gpu() const { return ordinal >= 0; }

  // CUDA's state does not survive a fork.
  void check_process() const {
    if (!is_gpu() || opened_by == getpid()) return;
    fail(Fault::device,
         "a GPU engine cannot run in a process that was forked after the GPU was opened; use "
         "multiprocessing's 'spawn' start method, or fork first and open the engine in each child");
  }

  const pid_t opened_by = getpid();
  int ordinal = -1, major = 0, minor = 0;
  std::string name = "cpu";
};

class Entered {
 public:
  explicit Entered(Device& device) : device_(device) {
    device.check_process();
    device.enter();
  }
  ~Entered() { device_.leave(); }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

 private:
  Device& device_;
};

// Owns a handle, and releases it in its device's context, whichever thread lets go last.
template <class T, class Release>
std::shared_ptr<T> own(Device& device, T* handle, Release release) {
  return {handle, [device = device.shared_from_this(), release](T* held) {
            try {
              Entered entered(*device);
              release(held);
            } catch (...) {
              // The driver has shut down, and has taken the handle with it.
            }
          }};
}

std::shared_ptr<Device> open_cpu(int threads = 1);
std::shared_ptr<Device> open_gpu(int ordinal);
// Whether a driver and a GPU are present. It opens no context.
bool has_gpu();

}  // namespace dro
