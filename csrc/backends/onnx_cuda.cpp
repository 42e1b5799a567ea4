// dit.onnx on ONNX Runtime's CUDA provider. It allocates and synchronises, so it runs uncaptured.
#include <algorithm>

#include "backends/onnx_session.h"
#include "backends/optional.h"

namespace dro {
namespace {

void add_cuda_provider(Ort::SessionOptions& options, const Binding& binding) {
  const OrtApi& api = Ort::GetApi();
  const std::string ordinal = std::to_string(binding.device.ordinal);
  const char *keys[] = {"device_id", "use_tf32"}, *values[] = {ordinal.c_str(), "0"};
  try {
    OrtCUDAProviderOptionsV2* cuda = nullptr;
    Ort::ThrowOnError(api.CreateCUDAProviderOptions(&cuda));
    const std::shared_ptr<OrtCUDAProviderOptionsV2> owner(cuda, api.ReleaseCUDAProviderOptions);
    Ort::ThrowOnError(api.UpdateCUDAProviderOptions(cuda, keys, values, std::size(keys)));
    Ort::ThrowOnError(api.UpdateCUDAProviderOptionsWithValue(cuda, "user_compute_stream",
                                                             binding.stream.handle()));
    options.AppendExecutionProvider_CUDA_V2(*cuda);
  } catch (const Ort::Exception& error) {
    fail(Fault::device,
         "ONNX Runtime's CUDA provider did not load; it needs the CUDA and cuDNN libraries: ",
         error.what());
  }
}

// A session is tied to one stream, so each rollout has its own, with its own copy of the weights.
class CudaDenoiser final : public OnnxDenoiser {
 public:
  CudaDenoiser(const Binding& binding, const OnnxModel& model)
      : OnnxDenoiser(binding, model,
                     {"Cuda", OrtDeviceAllocator, binding.device.ordinal, OrtMemTypeDefault}),
        encode_(binding.causal ? open(model, Pass::encode) : nullptr),
        denoise_(open(model, Pass::denoise)) {}

  void prepare(int rows) override {
    if (!encode_) return;
    wait_unless_capturable();
    with_onnxruntime([&] { run(*encode_, encode_tensors(0, rows / binding_.samples)); });
  }

 private:
  void velocity(int rows, int frames) override {
    with_onnxruntime([&] { run(*denoise_, denoise_tensors(0, rows, frames, frames)); });
  }

  std::shared_ptr<Ort::Session> open(const OnnxModel& model, Pass pass) const {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);
    add_cuda_provider(options, binding_);
    return own(binding_.device, new Ort::Session(model.open(pass, options)),
               std::default_delete<Ort::Session>());
  }

  // Binding copies an input that a CPU node reads, so it is done anew for every step.
  static void run(Ort::Session& session, const CallTensors& call) {
    Ort::IoBinding io(session);
    for (size_t i = 0; i < call.names.size(); ++i) {
      i < call.inputs ? io.BindInput(call.names[i], call.tensors[i])
                      : io.BindOutput(call.names[i], call.tensors[i]);
    }
    session.Run(Ort::RunOptions(), io);
  }

  const std::shared_ptr<Ort::Session> encode_, denoise_;
};

class OnnxCuda final : public Backend {
 public:
  explicit OnnxCuda(const EngineFile& file) : model_(file) {
    name = "ONNX Runtime CUDA fp32";
    const auto providers = Ort::GetAvailableProviders();
    if (std::count(providers.begin(), providers.end(), "CUDAExecutionProvider") == 0) {
      fail(Fault::device,
           "this ONNX Runtime has no CUDA provider; export dit.kernels, which is faster, or build "
           "this library against ONNX Runtime's GPU package");
    }
    // Another's graph does not say what it needs: allow for a few hundred copies of x.
    const Json* stated = file.metadata.find("row_bytes");
    row_bytes = stated ? stated->integer(0, int64_t(1) << 40)
                       : 1024 * file.spec.future * file.spec.frame_size();
    for (const CacheTensor& tensor : model_.cache) row_bytes += tensor.size * sizeof(float);
    causal = !model_.cache.empty();
  }

  std::unique_ptr<Denoiser> bind(const Binding& binding) override {
    return with_onnxruntime([&] { return std::make_unique<CudaDenoiser>(binding, model_); });
  }

 private:
  const OnnxModel model_;
};

}  // namespace

std::shared_ptr<Backend> load_onnx_cuda(const EngineFile& file) {
  return with_onnxruntime([&] { return std::make_shared<OnnxCuda>(file); });
}

}  // namespace dro
