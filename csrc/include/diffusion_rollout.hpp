// diffusion-rollout's C++17 interface, over diffusion_rollout.h, which describes each call.
//
//   namespace dr = diffusion_rollout;
//   dr::Engine engine("dit.onnx");
//   dr::Rollout rollout(engine);
//   rollout.set_context(dr::Frames(context.data(), engine.shape(4)));
//   rollout.advance(dr::Frames(frames.data(), engine.shape(97)));
//
// Threads: any number may share an Engine. One at a time may use a Rollout.
#ifndef DIFFUSION_ROLLOUT_HPP
#define DIFFUSION_ROLLOUT_HPP

#include <array>
#include <cmath>
#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "diffusion_rollout.h"

namespace diffusion_rollout {

class Error : public std::runtime_error {
 public:
  Error(dro_status code, const std::string& message, int64_t frames_written = 0)
      : std::runtime_error(message), status(code), written(frames_written) {}

  dro_status status;
  int64_t written;  // the frames that `Rollout::advance` handed over before it failed
};

namespace detail {

inline void check(dro_status status, int64_t written = 0) {
  if (status != DRO_OK) throw Error(status, dro_last_error(), written);
}

struct Release {
  void operator()(dro_engine* engine) const { dro_engine_close(engine); }
  void operator()(dro_rollout* rollout) const { dro_rollout_destroy(rollout); }
};

}  // namespace detail

inline const char* version() { return dro_version(); }

using Axes = std::array<int64_t, 4>;  // time, channel, x, y

// A view of the host's own array. T is float or double, and may be const where it is only read.
template <class T>
class Frames {
  static_assert(std::is_same_v<const T, const float> || std::is_same_v<const T, const double>,
                "frames are float or double");

 public:
  // Dense, in C order.
  Frames(T* data, const Axes& shape)
      : Frames(data, shape, {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3], 1}) {}

  // `data` is element (0, 0, 0, 0), and the strides are in elements.
  Frames(T* data, const Axes& shape, const Axes& strides)
      : array_{const_cast<std::remove_const_t<T>*>(data),
               sizeof(T) == sizeof(float) ? DRO_FLOAT : DRO_DOUBLE,
               DRO_HOST,
               {shape[0], shape[1], shape[2], shape[3]},
               {strides[0], strides[1], strides[2], strides[3]},
               nullptr} {}

  // The same view of memory on the engine's GPU. Work queued on the cudaStream_t comes first.
  [[nodiscard]] Frames on_device(void* stream) const {
    Frames view = *this;
    view.array_.memory = DRO_DEVICE;
    view.array_.stream = stream;
    return view;
  }

  // `count` of the frames, from `first` on.
  [[nodiscard]] Frames slice(int64_t first, int64_t count) const {
    if (first < 0 || count < 0 || count > size() - first) {
      throw Error(DRO_INVALID_INPUT,
                  "the slice does not lie within the " + std::to_string(size()) + " frames");
    }
    Frames view = *this;
    view.array_.data =
        static_cast<std::remove_const_t<T>*>(array_.data) + first * array_.strides[0];
    view.array_.shape[0] = count;
    return view;
  }

  int64_t size() const { return array_.shape[0]; }
  const dro_array* get() const { return &array_; }

 private:
  dro_array array_;
};

struct Channel {
  std::string name;
  double mean, deviation;  // of the training data
};

struct Calibration {
  double tau;
  double tolerance;  // the relative error up to which frames are trusted
};

class Engine {
 public:
  // `device` is a CUDA ordinal, DRO_CPU or DRO_DEFAULT_DEVICE.
  explicit Engine(const std::string& path, int device = DRO_DEFAULT_DEVICE, int threads = 1) {
    dro_engine* engine;
    detail::check(dro_engine_open(path.c_str(), device, threads, &engine));
    handle_.reset(engine);
  }

  dro_engine_info info() const {
    dro_engine_info found{};
    found.size = sizeof found;
    detail::check(dro_engine_get_info(get(), &found));
    return found;
  }

  Axes shape(int64_t frames) const {
    const dro_engine_info found = info();
    return {frames, found.channels, found.nx, found.ny};
  }

  Channel channel(int index) const {
    const char* name;
    double mean, deviation;
    detail::check(dro_engine_get_channel(get(), index, &name, &mean, &deviation));
    return {name, mean, deviation};
  }

  // Empty if the engine is not calibrated for this many DDIM steps. 0 means the default.
  std::optional<Calibration> calibration(int ddim_steps = 0) const {
    Calibration found;
    detail::check(dro_engine_get_calibration(get(), ddim_steps, &found.tau, &found.tolerance));
    return std::isnan(found.tau) ? std::nullopt : std::optional(found);
  }

  dro_engine* get() const { return handle_.get(); }

 private:
  std::unique_ptr<dro_engine, detail::Release> handle_;
};

// samples, ddim_steps, step, tau, seed, id and short_windows, each at its default.
struct Settings : dro_settings {
  Settings() : dro_settings DRO_DEFAULT_SETTINGS {}
};

using FrameInfo = dro_frame_info;

enum class Until : int32_t {
  all_frames = DRO_ALL_FRAMES,
  one_window = DRO_ONE_WINDOW,
  while_trusted = DRO_WHILE_TRUSTED
};

// Why trust has ended.
struct Withheld {
  int32_t reason;  // DRO_WITHHELD_NONE while it lasts
  const char* text;
};

// One trajectory. It may outlive its Engine.
class Rollout {
 public:
  explicit Rollout(const Engine& engine, const Settings& settings = {}) {
    dro_rollout* rollout;
    detail::check(dro_rollout_create(engine.get(), &settings, &rollout));
    handle_.reset(rollout);
  }

  template <class T>
  void set_context(const Frames<T>& frames) {
    detail::check(dro_rollout_set_context(get(), frames.get()));
  }

  template <class T>
  void push(const Frames<T>& frames) {
    detail::check(dro_rollout_push(get(), frames.get()));
  }

  // Returns how many frames were written. `info` is null, or has room for frames.size() entries.
  template <class T>
  int64_t advance(const Frames<T>& frames, Until until = Until::all_frames,
                  FrameInfo* info = nullptr) {
    static_assert(!std::is_const_v<T>, "advance writes to the frames");
    int64_t count = 0;
    const dro_status status =
        dro_rollout_advance(get(), static_cast<int32_t>(until), frames.get(), info, &count);
    detail::check(status, count);
    return count;
  }

  Withheld withheld() const {
    Withheld found;
    detail::check(dro_rollout_get_withheld(get(), &found.reason, &found.text));
    return found;
  }

  size_t state_size() const { return dro_rollout_state_size(get()); }

  void save(void* state, size_t size) { detail::check(dro_rollout_save(get(), state, size)); }

  std::vector<std::byte> save() {
    std::vector<std::byte> state(state_size());
    save(state.data(), state.size());
    return state;
  }

  void restore(const void* state, size_t size) {
    detail::check(dro_rollout_restore(get(), state, size));
  }

  void restore(const std::vector<std::byte>& state) { restore(state.data(), state.size()); }

  dro_rollout* get() const { return handle_.get(); }

 private:
  std::unique_ptr<dro_rollout, detail::Release> handle_;
};

}  // namespace diffusion_rollout

#endif
