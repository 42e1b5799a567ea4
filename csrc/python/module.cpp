// The core's Python module. runtime/_core.pyi gives its types.
#include <pybind11/stl.h>

#include "core/rollout.h"
#include "formats/onnx_passes.h"
#include "python/backend.h"
#include "python/jobs.h"

namespace py = pybind11;
using namespace dro;
using namespace py::literals;

namespace {

using Floats = Dense<float>;
using Reports = py::array_t<FrameReport>;
using Unlocked = py::call_guard<py::gil_scoped_release>;

struct Allocation {
  Buffer<char> memory;
};

void translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    constexpr const char* kTypes[] = {"InputError", "EngineError", "DeviceError", "DeviceError",
                                      "DivergedError"};
    const py::object text = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    py::set_error(py::module_::import("runtime.errors").attr(kTypes[int(error.fault)]), text);
  }
}

void bind_devices(py::module_& m) {
  py::class_<Allocation>(m, "Allocation").def_property_readonly("address", [](const Allocation& a) {
    return reinterpret_cast<uintptr_t>(a.memory.get());
  });
  py::class_<Device, std::shared_ptr<Device>>(m, "Device")
      .def_readonly("ordinal", &Device::ordinal)
      .def_readonly("name", &Device::name)
      .def_property_readonly("is_gpu", &Device::is_gpu)
      .def_property_readonly("capability",
                             [](const Device& d) { return std::pair(d.major, d.minor); })
      .def("check_process", &Device::check_process)
      .def("free_memory",
           [](Device& d) {
             Entered entered(d);
             return d.free_memory();
           })
      .def("allocate",
           [](Device& d, size_t bytes) {
             Entered entered(d);
             return Allocation{d.allocate<char>(bytes)};
           })
      .def("__enter__",
           [](std::shared_ptr<Device> d) {
             d->check_process();
             d->enter();
             return d;
           })
      .def("__exit__", [](Device& d, const py::args&) { d.leave(); });
  m.def("has_gpu", has_gpu);
  m.def("open_cpu", open_cpu, "threads"_a = 1);
  m.def("open_gpu", open_gpu, Unlocked());

  py::class_<Array>(m, "Array")
      .def(py::init<py::capsule>())
      .def(py::init<py::array>())
      .def(py::init<Device&, std::vector<int64_t>>())
      .def_property_readonly("shape", [](const Array& a) { return py::tuple(py::cast(a.shape)); })
      // Its content is complete before anyone can ask, so no stream needs to wait.
      .def("__dlpack__", [](const Array& a, const py::kwargs&) { return a.to_dlpack(); })
      .def("__dlpack_device__", [](const Array& a) { return std::pair(2, a.gpu); });
}

py::dict cache_shapes(const EngineFile& file) {
  py::dict shapes;
  for (const CacheTensor& tensor : file.blame([&] { return onnx_cache(file); }))
    shapes[py::str(tensor.name)] = py::tuple(py::cast(tensor.shape));
  return shapes;
}

Floats denoise(const Engine& engine, const Floats& context, const Floats& x, float level) {
  const Spec& spec = engine.spec;
  const auto holds_frames = [&](const Floats& a) {
    return a.ndim() > 2 && a.size() > 0 &&
           a.size() == a.shape(0) * a.shape(1) * py::ssize_t(spec.frame_size());
  };
  if (!holds_frames(context) || !holds_frames(x) || context.shape(1) != spec.context ||
      x.shape(0) % context.shape(0) != 0) {
    fail(
        Fault::input,
        "context and x must be (trajectories, C, channel, x, y) and (rows, F, channel, x, y), with "
        "as many rows for each trajectory");
  }
  Floats v(frames_shape(spec, {x.shape(0), x.shape(1)}));
  engine.denoise(context.data(), x.data(), level, int(context.shape(0)),
                 int(x.shape(0) / context.shape(0)), int(x.shape(1)), v.mutable_data());
  return v;
}

void bind_engines(py::module_& m) {
  py::class_<EngineFile>(m, "EngineFile", py::buffer_protocol())
      .def(py::init<std::string>())
      .def_buffer([](const EngineFile& f) {
        return py::buffer_info(reinterpret_cast<const uint8_t*>(f.data.data()),
                               py::ssize_t(f.data.size()));
      })
      .def_property_readonly("data", [](const py::object& self) { return py::memoryview(self); })
      .def_property_readonly("path",
                             [](const EngineFile& f) {
                               return py::module_::import("os").attr("fsdecode")(py::bytes(f.path));
                             })
      .def_property_readonly("metadata",
                             [](const EngineFile& f) {
                               return py::bytes(f.metadata_text).attr("decode")("utf-8", "replace");
                             })
      .def_property_readonly("cache", cache_shapes)
      .def("encode_pass", [](const EngineFile& f) { return py::bytes(onnx_encode_pass(f)); })
      .def("denoise_pass", [](const EngineFile& f) { return py::bytes(onnx_denoise_pass(f)); })
      .def_property_readonly("kind", [](const EngineFile& f) {
        constexpr const char* kNames[] = {"onnx", "kernels", "plan"};
        return kNames[int(f.kind)];
      });

  py::class_<PythonBinding>(m, "Binding")
      .def_readonly("context", &PythonBinding::context)
      .def_readonly("x", &PythonBinding::x)
      .def_readonly("level", &PythonBinding::level)
      .def_readonly("v", &PythonBinding::v)
      .def_readonly("stream", &PythonBinding::stream)
      .def_readonly("levels", &PythonBinding::levels)
      .def_readonly("horizons", &PythonBinding::horizons)
      .def_readonly("samples", &PythonBinding::samples)
      .def_readonly("max_rows", &PythonBinding::max_rows);

  py::class_<StepRule>(m, "StepRule")
      .def_property_readonly(
          "tau",
          [](const StepRule& r) { return r.fixed_step ? std::nullopt : std::optional(r.tau); })
      .def_property_readonly("withheld", [](const StepRule& r) { return int(r.withheld()); })
      .def_readonly("ddim_steps", &StepRule::ddim_steps)
      .def_readonly("short_windows", &StepRule::short_windows)
      .def_readonly("fixed_step", &StepRule::fixed_step);

  py::class_<Engine, std::shared_ptr<Engine>>(m, "Engine")
      .def(py::init([](const EngineFile& file, std::shared_ptr<Device> device, py::object python) {
        auto backend =
            python.is_none() ? load_kernels(file, device) : std::make_shared<PythonBackend>(python);
        return std::make_shared<Engine>(file, device, backend);
      }))
      .def_property_readonly("backend", [](const Engine& e) { return e.backend->name; })
      .def("step_rule", &Engine::step_rule, py::keep_alive<0, 1>())
      .def("check_samples", &Engine::check_samples)
      .def("largest_batch", &Engine::largest_batch)
      .def("denoise", denoise);

  m.def("probe_input", [](size_t size) { return Floats(size, probe_input(size).data()); });
  m.def("probe_index", probe_index);
  m.attr("PROBE_LEVEL") = kProbeLevel;
}

py::tuple next_window(Rollout& rollout, int64_t most) {
  Batch& batch = *rollout.batch;
  const Spec& spec = batch.spec;
  int ready;
  {
    py::gil_scoped_release unlocked;
    ready = rollout.ready();
  }
  const int step = rollout.reports()->step, count = int(std::min<int64_t>(ready, most));
  Floats frames(frames_shape(spec, {count}));
  Floats samples(frames_shape(spec, {batch.samples, batch.horizon(0)}));
  const Reports reports(count, rollout.reports());
  rollout.take(Array(frames).trajectories(*batch.engine, 1, 0, count).first, count);
  if (count < std::min<int64_t>(step, most)) rollout.ready();  // throws: the next one is not finite
  Entered entered(*batch.engine->device);
  batch.read_samples(0, samples.mutable_data());
  return py::make_tuple(frames, reports, samples, Floats(batch.horizon(0), batch.uncertainty(0)),
                        step);
}

void bind_rollouts(py::module_& m) {
  PYBIND11_NUMPY_DTYPE(FrameReport, uncertainty, gathered, error_estimate, step, withheld);
  py::class_<Batch, std::shared_ptr<Batch>>(m, "Batch")
      .def(py::init<std::shared_ptr<Engine>, int, int, int, bool>())
      .def("roll_out", roll_out_arrays)
      .def("stream", roll_out_stream);
  py::class_<Rollout>(m, "Rollout")
      .def(py::init<std::shared_ptr<Batch>, StepRule, uint64_t, uint64_t, uint32_t>())
      .def("set_context",
           [](Rollout& rollout, const Array& input, int64_t first_frame) {
             Batch& batch = *rollout.batch;
             const Frames frames =
                 input.trajectories(*batch.engine, 1, first_frame, batch.spec.context).first;
             follow_producer(batch, input);
             rollout.set_context(frames, batch.spec.context);
           })
      .def("hindcast", &Rollout::hindcast, Unlocked())
      .def("hindcast_rates", &Rollout::hindcast_rates, Unlocked())
      .def("next_window", next_window);
  m.def("describe_withheld", [](int reason) {
    check_range("the reason", reason, 0, kWithheldReasons - 1);
    return describe(Withheld(reason));
  });
  m.attr("DEFAULT_SAMPLES") = kDefaultSamples;
  m.attr("DEFAULT_DDIM_STEPS") = kDefaultDdimSteps;
  m.attr("MAX_ROWS") = kMaxRows;
  m.attr("MAX_FRAMES") = kMaxFrames;
}

}  // namespace

PYBIND11_MODULE(_diffusion_rollout, m) {
  py::register_local_exception_translator(translate);
  bind_devices(m);
  bind_engines(m);
  bind_rollouts(m);
}
