// A back end written in Python. runtime/backends/__init__.py describes its side.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "backends/backend.h"

namespace dro {

// Device addresses, as integers that any library takes.
struct PythonBinding {
  uintptr_t context, x, level, v, stream;
  uintptr_t horizons;  // in host memory
  int max_rows, samples;
  std::vector<float> levels;  // of the DDIM steps
};

// The core runs without the interpreter's lock, and may drop its last reference there.
inline std::shared_ptr<pybind11::object> hold(pybind11::object object) {
  return {new pybind11::object(std::move(object)), [](pybind11::object* held) {
            pybind11::gil_scoped_acquire lock;
            delete held;
          }};
}

class PythonDenoiser final : public VelocityDenoiser {
 public:
  PythonDenoiser(const pybind11::object& backend, const Binding& binding)
      : VelocityDenoiser(binding) {
    const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
    const PythonBinding io{address(binding.context),
                           address(binding.x),
                           address(level_.get()),
                           address(v_.get()),
                           address(binding.stream.handle()),
                           address(binding.horizons),
                           binding.max_rows,
                           binding.samples,
                           {binding.levels.begin(), binding.levels.end() - 1}};
    pybind11::gil_scoped_acquire lock;
    denoiser_ = hold(backend.attr("bind")(io));
  }

  void prepare(int rows) override {
    if (binding_.causal) wait_unless_capturable();
    call("prepare", rows);
  }

 private:
  void velocity(int rows, int frames) override {
    binding_.causal ? call("velocity", rows, frames) : call("velocity", rows);
  }

  template <class... Sizes>
  void call(const char* method, Sizes... sizes) {
    pybind11::gil_scoped_acquire lock;
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
    denoiser_->attr(method)(sizes...);
  }

  std::shared_ptr<pybind11::object> denoiser_;
};

class PythonBackend final : public Backend {
 public:
  explicit PythonBackend(pybind11::object backend) : backend_(hold(backend)) {
    name = backend.attr("name").cast<std::string>();
    needs_warm_up = capturable = backend.attr("capturable").cast<bool>();
    causal = pybind11::getattr(backend, "causal", pybind11::bool_(false)).cast<bool>();
    row_bytes = backend.attr("row_bytes").cast<size_t>();
  }

  std::unique_ptr<Denoiser> bind(const Binding& binding) override {
    return std::make_unique<PythonDenoiser>(*backend_, binding);
  }

 private:
  std::shared_ptr<pybind11::object> backend_;
};

}  // namespace dro
