#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "core/error.h"
#include "device/device.h"
#include "device/thread_pool.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace dro {
namespace {

// What `begin_quad` does for the whole quads of a predicted frame, in a loop that vectorises.
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void fill_noise(Key key, uint32_t start, uint32_t lead, uint32_t sample, int quads, float* to) {
  for (int quad = 0; quad < quads; ++quad)
    normal_quad(key, start, lead, sample, quad, to + 4 * quad);
}

// Calls work(i, channel, lane) for elements `from` to `to` - 1 of a frame, in runs that vectorise.
template <class Work>
DRO_SHARED void each_element(const Window& w, size_t from, size_t to, Work work) {
  for (size_t first = from, end; first < to; first = end) {
    const size_t index = first / w.cells, base = first / kLanes * kLanes;
    const Channel channel = w.channels[index];
    end = std::min((index + 1) * w.cells, base + kLanes);
    for (size_t i = first; i < end; ++i) work(i, channel, i - base);
  }
}

// What `begin_quad` does for a context frame, likewise.
void normalise_context(const Window w, uint32_t slot, uint32_t frame) {
  const Slot s = w.slots[slot];
  for (uint32_t copy = 0; copy < w.context_copies; ++copy) {
    float* to = context_frame(w, slot, copy, frame);
    each_element(w, 0, w.frame_size, [&](size_t i, const Channel& c, size_t) {
      to[i] = normalised_context(w, s, frame, i, c);
    });
  }
}

DRO_SHARED void measure_entry(const Window w, uint32_t slot, uint32_t entry) {
  if (!entry_is_used(w, slot, entry)) return;
  double lanes[kLanes] = {};
  sum_entry(w, slot, entry, [&](size_t first, size_t end, auto term) {
    each_element(w, first, end,
                 [&](size_t i, const Channel& c, size_t lane) { lanes[lane] += term(i, c); });
  });
  for (uint32_t half = kLanes / 2; half > 0; half /= 2) {
    for (uint32_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  report_entry(w, slot, entry, lanes[0]);
}

class CpuStream final : public Stream {
 public:
  CpuStream(Device& device, int threads) : device_(device), workers_(threads) {}

  void* handle() const override { return nullptr; }
  void wait() override {}
  void wait_for_stream(void*) override {}
  std::function<void()> capture(std::function<void()> enqueue) override { return enqueue; }

  void parallel_for(int count, const std::function<void(int)>& task) override {
    workers_.run(count, [&](int i) {
      Entered entered(device_);
      task(i);
    });
  }

  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void fill(float* to, float value, size_t size) override { std::fill_n(to, size, value); }

  void convert(const Conversion& conversion) override {
    for (size_t i = 0; i < conversion.size; ++i) convert_element(conversion, i);
  }

  void begin_window(const Window& w, uint32_t slots) override {
    each_frame(w, slots, w.context_frames + w.frames, [w](uint32_t slot, uint32_t frame) {
      const Slot& s = w.slots[slot];
      const uint32_t whole = w.frame_size / 4;
      if (frame < w.context_frames) {
        normalise_context(w, slot, frame);
        return;
      }
      const uint32_t lead = frame - w.context_frames;
      for (uint32_t row = 0; row < w.rows; ++row) {
        float* to = row_frame(w, slot, row, lead);
        const uint32_t noisy = std::min(whole, (noisy_values(w, s, row, lead) + 3) / 4);
        fill_noise(s.key, s.start, lead, row, noisy, to);
        std::fill(to + 4 * noisy, to + 4 * whole, 0.f);
      }
      if (4 * whole < w.frame_size) begin_quad(w, slot, frame, whole);
    });
  }

  void update(float* x, const float* v, float a, float b, size_t size) override {
    for (size_t i = 0; i < size; ++i) x[i] = ddim_update(x[i], v[i], a, b);
  }

  void measure_spread(const Window& w, uint32_t slots) override {
    each_frame(w, slots, report_size(w) - 1, [w](uint32_t slot, uint32_t entry) {
      Window pair = w;
      pair.samples = 2;  // as a constant, so that the loop over elements is the innermost
      w.samples == 2 ? measure_entry(pair, slot, entry) : measure_entry(w, slot, entry);
    });
  }

  void advance_window(const Window& w, uint32_t slots) override {
    each_frame(w, slots, w.context_frames + w.frames, [w](uint32_t slot, uint32_t frame) {
      const Window own = w;  // which no store can change
      if (frame == 0) report_step(own, slot);
      advance_frame(own, slot, frame, [&](auto write) {
        each_element(own, 0, own.frame_size,
                     [&](size_t i, const Channel& c, size_t) { write(i, c); });
      });
    });
  }

 private:
  template <class Work>
  void each_frame(const Window& w, uint32_t slots, uint32_t frames, Work work) {
    constexpr size_t kWorthWaking = 2048;  // values in a frame of every slot
    const int count = int(slots * frames);
    const auto task = [&](int i) { work(i / frames, i % frames); };
    size_t(slots) * w.frame_size < kWorthWaking ? Stream::parallel_for(count, task)
                                                : parallel_for(count, task);
  }

  Device& device_;
  Workers workers_;
};

class Cpu final : public Device {
 public:
  explicit Cpu(int threads) : threads_(threads) {}

#ifdef __x86_64__
  void enter() override {
    constexpr unsigned kFlushSubnormals = 0x8040, kMaskTraps = 0x1F80;
    if (depth_++ > 0) return;
    saved_control_ = _mm_getcsr();
    _mm_setcsr(kFlushSubnormals | kMaskTraps);
  }

  void leave() noexcept override {
    if (--depth_ == 0) _mm_setcsr(saved_control_);
  }
#else
  void enter() override {}
  void leave() noexcept override {}
#endif

  std::unique_ptr<Stream> make_stream() override {
    return std::make_unique<CpuStream>(*this, threads_);
  }

  size_t free_memory() override { return size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE); }

  Buffer<void> allocate_bytes(size_t bytes, bool) override {
    constexpr std::align_val_t kAlignment{256};
    return {::operator new(bytes, kAlignment), [=](void* p) { ::operator delete(p, kAlignment); }};
  }

 private:
  const int threads_;
  static inline thread_local unsigned depth_ = 0, saved_control_ = 0;
};

}  // namespace

std::shared_ptr<Device> open_cpu(int threads) { return std::make_shared<Cpu>(threads); }

}  // namespace dro
