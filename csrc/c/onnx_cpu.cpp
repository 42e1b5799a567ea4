// dit.onnx on ONNX Runtime's CPU provider, one row to a call, as in runtime/backends/cpu.py.
#include <algorithm>
#include <map>

#include "../engine.h"
#include "backends.h"
#include "onnx_session.h"
#include "workers.h"

namespace dro {
namespace {

class CpuDenoiser final : public GraphDenoiser {
 public:
  CpuDenoiser(const Binding& binding, std::shared_ptr<Ort::Session> session, int threads)
      : GraphDenoiser(binding),
        session_(std::move(session)),
        workers_(std::min(threads, binding.max_rows), [this](int row) { run(row); }) {
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    for (int row = 0; row < binding.max_rows; ++row) {
      rows_.push_back(wrap_tensors(memory, binding.spec, 1, addresses(row)));
    }
  }

  void prepare(int) override {}

 private:
  void velocity(int rows, int) override {
    with_onnxruntime([&] { workers_.run(rows); });
  }

  void run(int row) {
    Entered entered(binding_.device);
    Ort::Value* tensors = rows_[row].data();
    session_->Run(Ort::RunOptions(nullptr), kTensorNames, tensors, kGraphInputs,
                  kTensorNames + kGraphInputs, tensors + kGraphInputs, 1);
  }

  const std::shared_ptr<Ort::Session> session_;
  std::vector<std::vector<Ort::Value>> rows_;
  Workers workers_;
};

class OnnxCpu final : public Backend {
 public:
  OnnxCpu(const EngineFile& file, int threads)
      : model_(file), threads_(threads), usual_(session_for(kDefaultSamples)) {
    name = "ONNX Runtime fp32";
  }

  std::unique_ptr<Denoiser> bind(const Binding& binding) override {
    return with_onnxruntime([&] {
      // The probe's single row is not worth a session of its own.
      const auto session = binding.max_rows == 1 ? usual_ : session_for(binding.max_rows);
      return std::make_unique<CpuDenoiser>(binding, session, threads_);
    });
  }

 private:
  // Rows run side by side, and the threads that are left form the session's pool, which serves all
  // who call it. Rollouts that leave as many share a session, and so the weights.
  std::shared_ptr<Ort::Session> session_for(int rows) {
    const int callers = std::min(threads_, rows), pool = callers * (threads_ / callers - 1);
    const std::lock_guard lock(mutex_);
    if (const auto session = sessions_[pool].lock()) return session;
    Ort::SessionOptions options;
    // A stated number of threads also turns off pinning, which fails under Slurm.
    options.SetIntraOpNumThreads(pool + 1);
    options.AddConfigEntry("session.set_denormal_as_zero", "1");
    options.AddConfigEntry("session.force_spinning_stop", "1");
    Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, "rows", 1));
    const auto session = std::make_shared<Ort::Session>(model_.open(options));
    sessions_[pool] = session;
    return session;
  }

  const OnnxModel model_;
  const int threads_;
  std::mutex mutex_;
  std::map<int, std::weak_ptr<Ort::Session>> sessions_;  // by the size of their pool
  const std::shared_ptr<Ort::Session> usual_;
};

}  // namespace

std::shared_ptr<Backend> load_onnx_cpu(const EngineFile& file, int threads) {
  return with_onnxruntime([&] { return std::make_shared<OnnxCpu>(file, threads); });
}

}  // namespace dro
