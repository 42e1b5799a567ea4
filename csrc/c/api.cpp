// The C interface: checks the arguments, calls the core, and lets no exception out.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <cstring>

#include "backends/optional.h"
#include "core/rollout.h"
#include "diffusion_rollout.h"

using namespace dro;

struct dro_engine {
  std::shared_ptr<const Engine> core;
};

struct dro_rollout {
  Rollout core;
};

namespace {

thread_local char last_error[1024];

dro_status report(dro_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

// The host may trap exceptions or round another way, and must not see the flags that we raise.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&hosts_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&hosts_); }

 private:
  std::fenv_t hosts_;
};

template <class Call>
dro_status guarded(Call call) noexcept {
  constexpr dro_status kStatuses[] = {DRO_INVALID_INPUT, DRO_BAD_ENGINE, DRO_DEVICE_ERROR,
                                      DRO_OUT_OF_MEMORY, DRO_DIVERGED};
  const DefaultArithmetic arithmetic;
  try {
    call();
    return DRO_OK;
  } catch (const Error& error) {
    return report(kStatuses[int(error.fault)], error.what());
  } catch (const std::bad_alloc&) {
    return report(DRO_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(DRO_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(DRO_INTERNAL_ERROR, "a library failed and gave no reason");
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (!pointer) fail(Fault::input, "'", name, "' is a null pointer");
  return pointer;
}

// A caller that was compiled before fields were added is known by its size, `first`.
template <class Struct>
size_t checked_size(const Struct* value, size_t first, const char* type) {
  size_t size;
  std::memcpy(&size, value, sizeof size);
  if (size != sizeof(Struct) && size != first)
    fail(Fault::input, "'size' must be sizeof(", type, ")");
  return size;
}

template <class T, class Value>
std::optional<T> unless_zero(Value value) {
  return value != 0 ? std::optional<T>(value) : std::nullopt;
}

using Loader = std::shared_ptr<Backend> (*)(const EngineFile&, std::shared_ptr<Device>,
                                            int threads);

Loader loader_for(EngineKind kind) {
  if (kind == EngineKind::onnx) {
#ifdef DRO_WITH_ONNXRUNTIME
    return [](const EngineFile& file, std::shared_ptr<Device> device, int threads) {
      return file.blame(
          [&] { return device->is_gpu() ? load_onnx_cuda(file) : load_onnx_cpu(file, threads); });
    };
#else
    fail(Fault::engine,
         "this library was built without ONNX Runtime; install its C++ package and "
         "configure again with -DONNXRuntime_ROOT=<its folder>");
#endif
  }
  if (kind == EngineKind::plan) {
#ifdef DRO_WITH_TENSORRT
    return [](const EngineFile& file, std::shared_ptr<Device> device, int) {
      return file.blame([&] { return load_plan(file, device); });
    };
#else
    fail(Fault::engine,
         "this library was built without TensorRT; configure again with "
         "-DTensorRT_ROOT=<its folder>, or export dit.kernels");
#endif
  }
  return [](const EngineFile& file, std::shared_ptr<Device> device, int) {
    return load_kernels(file, device);
  };
}

// Checks a host's array, and orders our copies after its stream.
Frames frames_of(const dro_array* pointer, Batch& batch) {
  const dro_array& array = *required(pointer, "frames");
  const Spec& spec = batch.spec;
  const int64_t* shape = array.shape;
  check_range("the array's type", array.type, DRO_FLOAT, DRO_DOUBLE);
  check_range("the array's memory", array.memory, DRO_HOST, DRO_DEVICE);
  check_range("the array's number of frames", shape[0], 1, kMaxFrames);
  if (shape[1] != int64_t(spec.channels.size()) || shape[2] != spec.nx || shape[3] != spec.ny) {
    fail(Fault::input, "the array's frames are (", shape[1], ", ", shape[2], ", ", shape[3],
         "), and this engine takes (channel, x, y) = (", spec.channels.size(), ", ", spec.nx, ", ",
         spec.ny, ")");
  }
  Frames frames{
      required(array.data, "data"), {}, array.type == DRO_DOUBLE, array.memory == DRO_DEVICE};
  if (reinterpret_cast<uintptr_t>(array.data) % (frames.is_double ? 8 : 4) != 0) {
    fail(Fault::input, "the array is not aligned for its type");
  }
  const bool dense = std::count(array.strides, array.strides + 4, 0) == 4;
  int64_t dense_stride = 1;
  for (int axis = 3; axis >= 0; dense_stride *= shape[axis--]) {
    const int64_t stride = shape[axis] == 1 ? 0 : dense ? dense_stride : array.strides[axis];
    if (shape[axis] > 1 &&
        (stride == 0 || std::abs(double(stride)) * double(shape[axis]) > 0x1p56)) {
      fail(Fault::input, "the array's strides[", axis, "] cannot be ", stride);
    }
    frames.strides[axis] = stride;
  }
  Device& device = *batch.engine->device;
  Entered entered(device);
  if (frames.on_device) {
    if (!device.can_reach(array.data))
      fail(Fault::input, "the array is marked DRO_DEVICE, and is not on the engine's GPU");
    batch.copies().wait_for_stream(array.stream);
  } else if (device.is_device_only(array.data)) {
    fail(Fault::input, "the array is in a GPU's memory, and is not marked DRO_DEVICE");
  }
  return frames;
}

template <class T, class Value>
void write_if_given(T* to, Value value) {
  if (to) *to = value;
}

}  // namespace

const char* dro_last_error(void) { return last_error; }
const char* dro_version(void) { return DRO_VERSION; }

dro_status dro_engine_open(const char* path, int32_t device, int32_t threads, dro_engine** engine) {
  return guarded([&] {
    *required(engine, "engine") = nullptr;
    check_range("threads", threads, 1, 4096);
    check_range("device", device, DRO_DEFAULT_DEVICE, INT32_MAX);
    const EngineFile file(required(path, "path"));
    const Loader load = file.blame([&] { return loader_for(file.kind); });
    if (device == DRO_DEFAULT_DEVICE) device = file.kind == EngineKind::onnx ? DRO_CPU : 0;
    const auto opened = device == DRO_CPU ? open_cpu(threads) : open_gpu(device);
    *engine = new dro_engine{std::make_shared<Engine>(file, opened, load(file, opened, threads))};
  });
}

void dro_engine_close(dro_engine* engine) { delete engine; }

dro_status dro_engine_get_info(const dro_engine* engine, dro_engine_info* info) {
  return guarded([&] {
    const Engine& core = *required(engine, "engine")->core;
    const size_t size = checked_size(required(info, "info"), offsetof(dro_engine_info, ddim_steps),
                                     "dro_engine_info");
    const Spec& spec = core.spec;
    const dro_engine_info all{size,
                              int32_t(spec.channels.size()),
                              spec.nx,
                              spec.ny,
                              spec.context,
                              spec.future,
                              core.device->ordinal,
                              core.backend->name.c_str(),
                              spec.ddim_steps,
                              spec.ddim_steps_fixed,
                              spec.causal};
    std::memcpy(info, &all, size);
  });
}

dro_status dro_engine_get_channel(const dro_engine* engine, int32_t index, const char** name,
                                  double* mean, double* deviation) {
  return guarded([&] {
    const Spec& spec = required(engine, "engine")->core->spec;
    check_range("the channel", index, 0, spec.channels.size() - 1);
    write_if_given(name, spec.channels[index].c_str());
    write_if_given(mean, spec.scales[index].mean);
    write_if_given(deviation, spec.scales[index].std);
  });
}

dro_status dro_engine_get_calibration(const dro_engine* engine, int32_t ddim_steps, double* tau,
                                      double* tolerance) {
  return guarded([&] {
    check_range("ddim_steps", ddim_steps, 0, kMaxDdimSteps);
    const Spec& spec = required(engine, "engine")->core->spec;
    const Calibration* found = spec.calibration(ddim_steps ? ddim_steps : spec.ddim_steps);
    write_if_given(tau, found ? found->tau : NAN);
    write_if_given(tolerance, !found                                ? NAN
                              : found->withheld() == Withheld::none ? found->tolerance
                                                                    : 0);
  });
}

dro_status dro_rollout_create(const dro_engine* engine, const dro_settings* settings,
                              dro_rollout** rollout) {
  return guarded([&] {
    *required(rollout, "rollout") = nullptr;
    const auto& core = required(engine, "engine")->core;
    dro_settings s = DRO_DEFAULT_SETTINGS;
    if (settings) {
      std::memcpy(&s, settings,
                  checked_size(settings, offsetof(dro_settings, short_windows), "dro_settings"));
    }
    check_range("short_windows", s.short_windows, DRO_SHORT_AS_CALIBRATED, DRO_SHORT_OFF);
    const StepRule rule = core->step_rule(
        unless_zero<double>(s.tau), unless_zero<int64_t>(s.step),
        unless_zero<int64_t>(s.ddim_steps),
        s.short_windows ? std::optional(s.short_windows == DRO_SHORT_ON) : std::nullopt);
    auto batch =
        std::make_shared<Batch>(core, 1, s.samples ? s.samples : kDefaultSamples, rule.ddim_steps);
    *rollout = new dro_rollout{Rollout(batch, rule, s.seed, s.id)};
  });
}

void dro_rollout_destroy(dro_rollout* rollout) { delete rollout; }

dro_status dro_rollout_set_context(dro_rollout* rollout, const dro_array* frames) {
  return guarded([&] {
    Rollout& core = required(rollout, "rollout")->core;
    const Frames checked = frames_of(frames, *core.batch);
    core.set_context(checked, frames->shape[0]);
  });
}

dro_status dro_rollout_push(dro_rollout* rollout, const dro_array* frames) {
  return guarded([&] {
    Rollout& core = required(rollout, "rollout")->core;
    const Frames checked = frames_of(frames, *core.batch);
    core.push(checked, frames->shape[0]);
  });
}

dro_status dro_rollout_advance(dro_rollout* rollout, int32_t until, const dro_array* frames,
                               dro_frame_info* info, int64_t* count) {
  int64_t done = 0;
  const dro_status status = guarded([&] {
    Rollout& core = required(rollout, "rollout")->core;
    check_range("until", until, DRO_ALL_FRAMES, DRO_WHILE_TRUSTED);
    if (until != DRO_ALL_FRAMES) required(count, "count");
    const Frames output = frames_of(frames, *core.batch);
    for (bool stop = false; !stop && done < frames->shape[0];) {
      const int most = int(std::min<int64_t>(core.ready(), frames->shape[0] - done));
      const FrameReport* reports = core.reports();
      int taken = 0;
      for (; taken < most && (!reports[taken].withheld || until != DRO_WHILE_TRUSTED); ++taken) {
        const FrameReport& r = reports[taken];
        if (info)
          info[done + taken] = {r.uncertainty, r.gathered, r.error_estimate, r.step, !r.withheld};
      }
      core.take(skip(output, done * output.strides[0]), taken);
      done += taken;
      stop = taken < most || (until == DRO_ONE_WINDOW && core.no_frames_waiting());
    }
  });
  write_if_given(count, done);
  return status;
}

dro_status dro_rollout_get_withheld(const dro_rollout* rollout, int32_t* reason,
                                    const char** text) {
  static_assert(DRO_WITHHELD_OLD_RUN == int(Withheld::old_run) && kWithheldReasons == 8);
  return guarded([&] {
    const Withheld found = required(rollout, "rollout")->core.withheld();
    write_if_given(reason, int32_t(found));
    write_if_given(text, describe(found));
  });
}

size_t dro_rollout_state_size(const dro_rollout* rollout) {
  return rollout ? rollout->core.state_size() : 0;
}

dro_status dro_rollout_save(dro_rollout* rollout, void* state, size_t size) {
  return guarded([&] {
    Rollout& core = required(rollout, "rollout")->core;
    if (size != core.state_size())
      fail(Fault::input, "the state takes ", core.state_size(), " bytes, not ", size);
    core.save(static_cast<char*>(required(state, "state")));
  });
}

dro_status dro_rollout_restore(dro_rollout* rollout, const void* state, size_t size) {
  return guarded([&] {
    required(rollout, "rollout")
        ->core.restore(static_cast<const char*>(required(state, "state")), size);
  });
}
