// Runs dit.plan inside the core's CUDA graph, as runtime/backends/tensorrt.py does.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>

#include "backends.h"
#include "graph.h"

namespace dro {
namespace {

constexpr char kRebuild[] = "build it here with `python -m export MODEL --output dit.plan`";

// The errors that TensorRT has logged on this thread since the last `check`.
thread_local char logged[640];

class Logger final : public nvinfer1::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity > Severity::kERROR) return;
    const size_t used = std::strlen(logged);
    std::snprintf(logged + used, sizeof logged - used, " %s", message);
  }
};

// TensorRT fails by returning false or null. `action` completes "TensorRT could not ...".
template <class Result>
Result check(Result result, const char* action) {
  const std::string reason = result ? "" : *logged ? logged : " it gave no reason";
  *logged = '\0';
  if (!result) fail(Fault::engine, "TensorRT could not ", action, ":", reason);
  return result;
}

template <class T>
std::shared_ptr<T> adopt(Device& device, T* made, const char* action) {
  return own(device, check(made, action), std::default_delete<T>());
}

std::string library_version() {
  std::string version = std::to_string(getInferLibMajorVersion());
  for (int part : {getInferLibMinorVersion(), getInferLibPatchVersion(), getInferLibBuildVersion()})
    version += "." + std::to_string(part);
  return version;
}

// Only the library and the version that built a plan can load it, on the same kind of GPU.
void check_origin(const Json& built, const Device& gpu) {
  if (built["library"].string() != "tensorrt") {
    fail(Fault::engine,
         "TensorRT-RTX built it, and the C library runs only plans of full TensorRT; install "
         "that and ",
         kRebuild, ", or export dit.kernels");
  }
  if (const std::string& version = built["version"].string(); version != library_version()) {
    fail(Fault::engine, "it needs TensorRT ", version, ", and this is ", library_version(),
         "; install that version, or ", kRebuild);
  }
  const std::string arch = "sm_" + std::to_string(10 * gpu.major + gpu.minor);
  if (built["arch"].string() != arch) {
    fail(Fault::engine, "it was built for ", built["arch"].string(), ", and the ", gpu.name, " is ",
         arch, "; ", kRebuild);
  }
}

// The core sizes its buffers from the metadata, and TensorRT would write past them.
void check_tensors(const nvinfer1::ICudaEngine& engine, const Spec& spec) {
  const auto shapes = graph_shapes(spec, -1);
  bool same = engine.getNbIOTensors() == kGraphTensors;
  for (size_t i = 0; same && i < kGraphTensors; ++i) {
    const nvinfer1::Dims found = engine.getTensorShape(kTensorNames[i]);  // -1 axes if absent
    same = found.nbDims == int(shapes[i].size()) &&
           std::equal(shapes[i].begin(), shapes[i].end(), found.d) &&
           engine.getTensorDataType(kTensorNames[i]) == nvinfer1::DataType::kFLOAT;
  }
  *logged = '\0';
  if (!same) {
    fail(Fault::engine, "its tensors are not the float32 ones that its metadata describes; ",
         kRebuild);
  }
}

// A captured graph is valid only while its execution context stays as it was, so each number of
// rows has a context of its own. One graph runs at a time, so they all share their scratch memory.
class PlanDenoiser final : public GraphDenoiser {
 public:
  PlanDenoiser(const Binding& binding, nvinfer1::ICudaEngine& engine)
      : GraphDenoiser(binding), engine_(engine) {
    prepare(binding.max_rows);  // the largest first, so that its scratch memory serves the rest
  }

  // The first call for a number of rows allocates, and so must come before the capture.
  void prepare(int rows) override {
    if (contexts_.count(rows)) return;
    const auto context = adopt(
        binding_.device,
        engine_.createExecutionContext(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED),
        "create an execution context");
    const auto shapes = graph_shapes(binding_.spec, rows);
    for (size_t i = 0; i < kGraphInputs; ++i) {
      nvinfer1::Dims shape{int32_t(shapes[i].size()), {}};
      std::copy(shapes[i].begin(), shapes[i].end(), shape.d);
      check(context->setInputShape(kTensorNames[i], shape), "set an input's shape");
    }
    for (size_t i = 0; i < kGraphTensors; ++i) {
      check(context->setTensorAddress(kTensorNames[i], addresses()[i]), "set a tensor's address");
    }
    // Zero means that TensorRT could not work it out. The bound for all shapes is always enough.
    int64_t needed = context->updateDeviceMemorySizeForShapes();
    if (needed == 0) needed = engine_.getDeviceMemorySizeV2();
    if (scratch_.empty() || needed > scratch_bytes_) {
      scratch_.push_back(binding_.device.allocate<char>(needed));
      scratch_bytes_ = needed;
    }
    context->setDeviceMemoryV2(scratch_.back().get(), scratch_bytes_);
    contexts_[rows] = context;
  }

 private:
  void velocity(int rows, int) override {
    const auto stream = static_cast<cudaStream_t>(binding_.stream.handle());
    check(contexts_.at(rows)->enqueueV3(stream), "run the network");
  }

  nvinfer1::ICudaEngine& engine_;
  std::vector<Buffer<char>> scratch_;  // the last is the largest
  int64_t scratch_bytes_ = 0;
  std::map<int, std::shared_ptr<nvinfer1::IExecutionContext>> contexts_;  // by their rows
};

class Plan final : public Backend {
 public:
  Plan(const EngineFile& file, Device& gpu) {
    const Json* built = file.metadata.find("tensorrt");
    if (!built || !file.metadata.find("max_rows")) {
      fail(Fault::engine, "it does not say what built it; ", kRebuild);
    }
    check_origin(*built, gpu);
    name = "TensorRT " + library_version() + ", " + (*built)["attention"].string() + " attention";
    capturable = needs_warm_up = true;

    // TensorRT keeps the first logger that it is given, and may use it as the process ends.
    static Logger& logger = *new Logger;
    runtime_ = adopt(gpu, nvinfer1::createInferRuntime(logger), "create a runtime");
    engine_ = adopt(gpu, runtime_->deserializeCudaEngine(file.data.data(), file.data.size()),
                    "load the plan, which may be damaged or too large for this GPU");
    check_tensors(*engine_, file.spec);
    row_bytes = (engine_->getDeviceMemorySizeV2() + file.spec.max_rows - 1) / file.spec.max_rows;
  }

  std::unique_ptr<Denoiser> bind(const Binding& binding) override {
    return std::make_unique<PlanDenoiser>(binding, *engine_);
  }

 private:
  std::shared_ptr<nvinfer1::IRuntime> runtime_;
  std::shared_ptr<nvinfer1::ICudaEngine> engine_;
};

}  // namespace

std::shared_ptr<Backend> load_plan(const EngineFile& file, std::shared_ptr<Device> device) {
  if (!device->is_gpu())
    fail(Fault::device, "dit.plan runs on a GPU only; export dit.onnx for the CPU");
  Entered entered(*device);
  return std::make_shared<Plan>(file, *device);
}

}  // namespace dro
