// Runs dit.plan inside the core's CUDA graph, as runtime/backends/tensorrt.py does.
#include <NvInferRuntime.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <tuple>

#include "backends/onnx_graph.h"
#include "backends/optional.h"
#include "device/gpu_advice.h"

namespace dro {
namespace {

constexpr char kRebuild[] = "build it here with `diffusion-rollout export MODEL --output dit.plan`";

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
  const int capability = 10 * gpu.major + gpu.minor;
  const std::string arch = "sm_" + std::to_string(capability);
  if (capability < 75) {
    fail(Fault::engine, "TensorRT needs a GPU of sm_75 or later, and the ", gpu.name, " is ", arch,
         "; ", other_engine(gpu));
  }
  if (built["library"].string() != "tensorrt") {
    fail(Fault::engine,
         "TensorRT-RTX built it, and the C library runs only plans of full TensorRT; install "
         "that and ",
         kRebuild, ", or ", other_engine(gpu));
  }
  if (const std::string& version = built["version"].string(); version != library_version()) {
    fail(Fault::engine, "it needs TensorRT ", version, ", and this is ", library_version(),
         "; install that version, or ", kRebuild);
  }
  if (built["arch"].string() != arch) {
    fail(Fault::engine, "it was built for ", built["arch"].string(), ", and the ", gpu.name, " is ",
         arch, "; ", kRebuild);
  }
}

// A plan with a cache has a profile for each pass, in which the other pass's tensors are empty. The
// first writes the cache, and the second reads it. A plain plan has one pass, under either mask.
enum Pass { kWhole = -1, kEncode, kDenoise };
constexpr std::string_view kCache = "cache.", kPast = "past.";
constexpr size_t kAlignment = 256;  // of every tensor's address

struct Cached {
  std::string output, input;
  Shape shape;   // with -1 trajectories
  size_t bytes;  // for each trajectory
};

bool has_tensor(const nvinfer1::ICudaEngine& engine, const char* name, const Shape& shape,
                nvinfer1::DataType type) {
  const nvinfer1::Dims found = engine.getTensorShape(name);  // -1 axes if absent
  return found.nbDims == int(shape.size()) && std::equal(shape.begin(), shape.end(), found.d) &&
         engine.getTensorDataType(name) == type;
}

// Returns the cache. The core sizes its buffers from the metadata, and TensorRT would write past
// them, so all else must agree with that.
std::vector<Cached> read_tensors(const nvinfer1::ICudaEngine& engine, const Spec& spec) {
  using nvinfer1::DataType;
  std::vector<Cached> cache;
  bool same = true;
  for (int i = 0; spec.causal && i < engine.getNbIOTensors(); ++i) {
    const std::string name = engine.getIOTensorName(i);
    if (name.rfind(kPast, 0) != 0) continue;
    const nvinfer1::Dims found = engine.getTensorShape(name.c_str());
    Cached& held = cache.emplace_back(
        Cached{std::string(kCache) + name.substr(kPast.size()), name, Shape{-1}, 2});
    for (int axis = 1; axis < found.nbDims; ++axis) {
      same = same && found.d[axis] > 0;
      held.shape.push_back(found.d[axis]);
      held.bytes *= found.d[axis];
    }
    for (const std::string& each : {held.input, held.output})
      same = same && has_tensor(engine, each.c_str(), held.shape, DataType::kHALF);
  }
  same = same && size_t(engine.getNbIOTensors()) == kGraphTensors + 2 * cache.size();
  // Where F is 1, TensorRT may call a causal plan's frames fixed.
  const auto whole = graph_shapes(spec, -1);
  auto leading = whole;
  if (!cache.empty()) leading[1][1] = leading[3][1] = -1;  // x and v
  for (size_t i = 0; same && i < kGraphTensors; ++i) {
    same = has_tensor(engine, kTensorNames[i], leading[i], DataType::kFLOAT) ||
           has_tensor(engine, kTensorNames[i], whole[i], DataType::kFLOAT);
  }
  *logged = '\0';
  if (!same) fail(Fault::engine, "its inputs and outputs do not match its metadata; ", kRebuild);
  return cache;
}

// A captured graph is valid only while its execution context stays as it was, so each set of sizes
// has a context of its own. One runs at a time, so they all share their scratch memory. The first
// call with a set of sizes allocates, and so must come before the capture.
class PlanDenoiser final : public GraphDenoiser {
 public:
  PlanDenoiser(const Binding& binding, nvinfer1::ICudaEngine& engine,
               const std::vector<Cached>& cache)
      : GraphDenoiser(binding),
        engine_(engine),
        cache_(cache),
        sampling_pass_(binding.causal ? kDenoise : kWhole) {
    const size_t trajectories = binding.max_rows / binding.samples;
    for (const Cached& held : cache)
      cached_.push_back(binding.device.allocate<char>(kAlignment + trajectories * held.bytes));
    // The largest first, so that its scratch memory serves the rest.
    context_for(sampling_pass_, binding.max_rows, binding.spec.future);
  }

  void prepare(int rows) override {
    if (binding_.causal) run(kEncode, rows, 1);
  }

 private:
  void velocity(int rows, int frames) override { run(sampling_pass_, rows, frames); }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(binding_.stream.handle()); }

  void run(Pass pass, int rows, int frames) {
    check(context_for(pass, rows, frames).enqueueV3(stream()), "run the network");
  }

  nvinfer1::IExecutionContext& context_for(Pass pass, int rows, int frames) {
    auto& kept = contexts_[{pass, rows, frames}];
    if (kept) return *kept;
    const auto context = adopt(
        binding_.device,
        engine_.createExecutionContext(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED),
        "create an execution context");
    if (pass != kWhole)
      check(context->setOptimizationProfileAsync(pass, stream()), "choose a profile");
    set_tensors(*context, pass, rows, frames);
    // Zero means that TensorRT could not work it out. The bound for all shapes is always enough.
    int64_t needed = context->updateDeviceMemorySizeForShapes();
    if (needed == 0) needed = engine_.getDeviceMemorySizeV2();
    if (scratch_.empty() || needed > scratch_bytes_) {
      scratch_.push_back(binding_.device.allocate<char>(needed));
      scratch_bytes_ = needed;
    }
    context->setDeviceMemoryV2(scratch_.back().get(), scratch_bytes_);
    return *(kept = context);
  }

  void set_tensors(nvinfer1::IExecutionContext& context, Pass pass, int rows, int frames) {
    const auto set_shape = [&](const char* name, const Shape& sizes) {
      nvinfer1::Dims shape{int32_t(sizes.size()), {}};
      std::copy(sizes.begin(), sizes.end(), shape.d);
      check(context.setInputShape(name, shape), "set an input's shape");
    };
    const auto set_address = [&](const char* name, void* address) {
      check(context.setTensorAddress(name, address), "set a tensor's address");
    };
    const bool encode = pass == kEncode;
    const int trajectories = rows / binding_.samples;
    auto shapes = graph_shapes(binding_.spec, rows);
    if (pass != kWhole) {
      shapes[0][0] = encode ? trajectories : 0;  // context
      shapes[1][0] = encode ? 0 : rows;          // x
      shapes[1][1] = frames;
    }
    for (size_t i = 0; i < kGraphInputs; ++i) set_shape(kTensorNames[i], shapes[i]);
    for (size_t i = 0; i < kGraphTensors; ++i) set_address(kTensorNames[i], addresses()[i]);
    for (size_t i = 0; i < cache_.size(); ++i) {
      Shape shape = cache_[i].shape;
      shape[0] = encode ? 0 : trajectories;
      set_shape(cache_[i].input.c_str(), shape);
      // An empty tensor needs an address of its own too.
      set_address(cache_[i].output.c_str(), cached_[i].get() + (encode ? kAlignment : 0));
      set_address(cache_[i].input.c_str(), cached_[i].get() + (encode ? 0 : kAlignment));
    }
  }

  nvinfer1::ICudaEngine& engine_;
  const std::vector<Cached>& cache_;
  const Pass sampling_pass_;
  std::vector<Buffer<char>> cached_;
  std::vector<Buffer<char>> scratch_;  // the last is the largest
  int64_t scratch_bytes_ = 0;
  // By their pass, rows and frames.
  std::map<std::tuple<Pass, int, int>, std::shared_ptr<nvinfer1::IExecutionContext>> contexts_;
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
    cache_ = read_tensors(*engine_, file.spec);
    // Without a cache, the core gives even a causal model whole windows and a context a row.
    causal = !cache_.empty();
    if (file.spec.causal && !causal) name += ", whole windows";
    row_bytes = (engine_->getDeviceMemorySizeV2() + file.spec.max_rows - 1) / file.spec.max_rows;
    // A trajectory of a rollout has two rows or more.
    for (const Cached& held : cache_) row_bytes += held.bytes / 2;
  }

  std::unique_ptr<Denoiser> bind(const Binding& binding) override {
    return std::make_unique<PlanDenoiser>(binding, *engine_, cache_);
  }

 private:
  std::shared_ptr<nvinfer1::IRuntime> runtime_;
  std::shared_ptr<nvinfer1::ICudaEngine> engine_;
  std::vector<Cached> cache_;
};

}  // namespace

std::shared_ptr<Backend> load_plan(const EngineFile& file, std::shared_ptr<Device> device) {
  if (!device->is_gpu())
    fail(Fault::device, "dit.plan runs on a GPU only; export dit.onnx for the CPU");
  Entered entered(*device);
  return std::make_shared<Plan>(file, *device);
}

}  // namespace dro
