// dit.onnx on ONNX Runtime's CPU provider, one row to a call, as in runtime/backends/cpu.py.
#include <algorithm>
#include <map>
#include <mutex>

#include "backends/onnx_session.h"
#include "backends/optional.h"
#include "core/engine.h"

namespace dro {
namespace {

using Session = std::shared_ptr<Ort::Session>;

class CpuDenoiser final : public OnnxDenoiser {
 public:
  CpuDenoiser(const Binding& binding, const OnnxModel& model, Session encode, Session denoise)
      : OnnxDenoiser(binding, model,
                     Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault)),
        encode_(std::move(encode)),
        denoise_(std::move(denoise)) {}

  void prepare(int rows) override {
    if (!encode_) return;
    parallel_for(*encode_, rows / binding_.samples,
                 [&](int first) { return encode_tensors(first, 1); });
  }

 private:
  // Each row runs on its own number of frames, whatever its neighbours'.
  void velocity(int rows, int frames) override {
    parallel_for(*denoise_, rows, [&](int row) {
      const int own = binding_.causal ? binding_.horizons[row / binding_.samples] : frames;
      return denoise_tensors(row, 1, own, frames);
    });
  }

  template <class MakeTensors>
  void parallel_for(Ort::Session& session, int calls, MakeTensors make_tensors) {
    with_onnxruntime([&] {
      binding_.stream.parallel_for(calls, [&](int call) {
        auto [names, tensors, inputs] = make_tensors(call);
        session.Run(Ort::RunOptions(nullptr), names.data(), tensors.data(), inputs, &names[inputs],
                    &tensors[inputs], names.size() - inputs);
      });
    });
  }

  const Session encode_, denoise_;
};

class OnnxCpu final : public Backend {
 public:
  OnnxCpu(const EngineFile& file, int threads)
      : model_(file),
        threads_(threads),
        central_(file.spec.central),
        encode_(model_.cache.empty() ? nullptr : session_for(Pass::encode, 1)),
        usual_(session_for(Pass::denoise, kDefaultSamples)) {
    name = "ONNX Runtime fp32";
    causal = bool(encode_);
  }

  std::unique_ptr<Denoiser> bind(const Binding& binding) override {
    return with_onnxruntime([&] {
      // The probe's single row is not worth a session of its own.
      const int rows = binding.max_rows;
      return std::make_unique<CpuDenoiser>(binding, model_, encode_,
                                           rows == 1 ? usual_ : session_for(Pass::denoise, rows));
    });
  }

 private:
  // Rows run side by side, and the threads that are left form the session's pool, which serves all
  // who call it. Rollouts that leave as many share a session, and so the weights.
  Session session_for(Pass pass, int rows) {
    const int callers = std::min(threads_, rows), pool = callers * (threads_ / callers - 1);
    const std::lock_guard lock(mutex_);
    if (const auto session = sessions_[{pass, pool}].lock()) return session;
    Ort::SessionOptions options;
    // A stated number of threads also turns off pinning, which fails under Slurm.
    options.SetIntraOpNumThreads(pool + 1);
    if (central_)
      options.DisableMemPattern();  // it gains a compact model no time, and takes memory
    options.AddConfigEntry("session.set_denormal_as_zero", "1");
    options.AddConfigEntry("session.force_spinning_stop", "1");
    for (const char* axis : {"rows", "trajectories"})
      Ort::ThrowOnError(Ort::GetApi().AddFreeDimensionOverrideByName(options, axis, 1));
    const auto session = std::make_shared<Ort::Session>(model_.open(pass, options));
    sessions_[{pass, pool}] = session;
    return session;
  }

  const OnnxModel model_;
  const int threads_;
  const bool central_;
  std::mutex mutex_;
  std::map<std::pair<Pass, int>, std::weak_ptr<Ort::Session>> sessions_;  // and by their pool
  const Session encode_, usual_;
};

}  // namespace

std::shared_ptr<Backend> load_onnx_cpu(const EngineFile& file, int threads) {
  return with_onnxruntime([&] { return std::make_shared<OnnxCpu>(file, threads); });
}

}  // namespace dro
