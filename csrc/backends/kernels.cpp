// Runs dit.kernels: loads its cubins and weights, and replays its launch order
// (docs/contributing/kernels.md).
#include <algorithm>
#include <cstring>
#include <map>
#include <optional>

#include "backends/backend.h"
#include "device/cuda_driver.h"
#include "device/gpu_advice.h"

namespace dro {
namespace {

constexpr size_t kMaxArguments = 64;
constexpr int64_t kMaxBufferBytes = int64_t(1) << 40;
// Code for sm_80 may need more shared memory than sm_86 has, and that of old releases CUDA 13.
constexpr char kExportAgain[] = "export the engine again with this release, and with no --arch";

// What a launch may ask for, beside constants. The scratch buffers follow these.
enum Variable : size_t {
  kContext,
  kX,
  kLevels,
  kStep,
  kSteps,
  kRows,
  kFrames,
  kSamples,
  kBlocks,
  kA,
  kB,
  kFirstBuffer
};
constexpr const char* kVariableNames[] = {"context", "x",       "levels", "step", "steps", "rows",
                                          "frames",  "samples", "blocks", "a",    "b"};

// Any argument fits 64 bits, and the driver reads as many of them as the kernel declares.
template <class T>
uint64_t bits(T value) {
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  return word;
}

struct Argument {
  bool variable;
  uint64_t value;  // a variable's index, or a constant's bits
};

struct Launch {
  CUfunction function;
  LaunchShape shape;
  std::vector<unsigned> blocks;  // for 1 to F frames, if their number changes the shape
  // If set, a row of the grid is a trajectory: its samples' blocks, then these in the first step.
  std::optional<unsigned> context_blocks;
  std::vector<Argument> arguments;
};

struct Variant {
  int min_rows, min_frames;
  std::vector<Launch> prepare, step;
};

struct Scratch {
  std::string name;
  size_t per_row, per_trajectory, per_level;
};

// Cubins work within a major version. Failing those, the driver compiles the PTX.
const Json& choose_target(const Json& targets, const Device& gpu) {
  const std::string arch = "sm_" + std::to_string(10 * gpu.major + gpu.minor);
  const Json* ptx = targets.find("compute_80");
  // NVIDIA does not promise that a Jetson runs other GPUs' cubins.
  if (ptx && (arch == "sm_87" || arch == "sm_101")) return *ptx;
  for (int minor = gpu.minor; minor >= 0; --minor) {
    if (const Json* target = targets.find("sm_" + std::to_string(10 * gpu.major + minor)))
      return *target;
  }
  if (gpu.major < 8) {
    fail(Fault::engine, "dit.kernels needs a GPU of sm_80 or later, and the ", gpu.name, " is ",
         arch, "; ", gpu.minor >= 5 ? "export dit.plan with full TensorRT, or " : "",
         other_engine(gpu));
  }
  if (ptx) return *ptx;
  std::string held;
  for (const Json& target : targets.members()) held += (held.empty() ? "" : ", ") + target.key();
  fail(Fault::engine, "it was built for ", held, ", and the ", gpu.name, " is ", arch,
       "; export it again, with --arch ", arch, " or with no --arch");
}

class Kernels final : public Backend, public std::enable_shared_from_this<Kernels> {
 public:
  Kernels(const EngineFile& file, Device& device) {
    name = "Triton kernels";
    capturable = true;
    const Json& program = file.metadata["program"];
    const Json& target = choose_target(program["targets"], device);
    causal = target.find("causal") && target["causal"].boolean();
    for (const Json& buffer : program["buffers"].members()) {
      const auto bytes = [&](const char* key) -> size_t {
        return buffer.find(key) ? buffer[key].integer(0, kMaxBufferBytes) : 0;
      };
      scratch.push_back(
          {buffer.key(), bytes("per_row"), bytes("per_trajectory"), bytes("per_level")});
      // A trajectory of a rollout has two rows or more.
      row_bytes += scratch.back().per_row + scratch.back().per_trajectory / 2;
    }
    const auto stream = device.make_stream();
    const Source source{file, target["kernels"], device, *stream};
    setup = read_launches(target["setup"], source);
    for (const Json& variant : target["variants"].elements()) {
      const Json* frames = variant.find("min_frames");
      variants.push_back({int(variant["min_rows"].integer(1, kMaxRows)),
                          frames ? int(frames->integer(1, INT32_MAX)) : 1,
                          read_launches(variant["prepare"], source),
                          read_launches(variant["step"], source)});
    }
    if (variants.empty() || variants[0].min_rows != 1 || variants[0].min_frames != 1)
      fail(Fault::engine, "it has no launches for one row");
    stream->wait();
  }

  std::unique_ptr<Denoiser> bind(const Binding& binding) override;

  std::vector<Scratch> scratch;
  std::vector<Launch> setup;
  std::vector<Variant> variants;

 private:
  struct Source {
    const EngineFile& file;
    const Json& kernels;
    Device& device;
    Stream& stream;
  };

  std::vector<Launch> read_launches(const Json& list, const Source& source) {
    // Older drivers cannot capture an overlapping launch. The kernels' waits are then not needed.
    const bool graphs_overlap = driver_version() >= 12030;
    std::vector<Launch> launches;
    for (const Json& entry : list.elements()) {
      const Json& kernel = source.kernels[entry["kernel"].string()];
      const Json* overlap = entry.find("overlap");
      const Json* by_frames = entry.find("blocks_by_frames");
      std::vector<unsigned> blocks;
      if (by_frames) {
        for (const Json& count : by_frames->elements())
          blocks.push_back(unsigned(count.integer(1, INT32_MAX)));
        if (blocks.size() != size_t(source.file.spec.future))
          fail(Fault::engine, "a launch does not state its blocks for each number of frames");
      }
      const LaunchShape shape{by_frames ? 0 : unsigned(entry["blocks"].integer(1, INT32_MAX)),
                              1,
                              1,
                              unsigned(kernel["threads"].integer(1, 1024)),
                              unsigned(kernel["shared"].integer(0, 1 << 20)),
                              overlap && overlap->boolean() && graphs_overlap};
      Launch& made = launches.emplace_back(Launch{function(kernel, source), shape, blocks, {}, {}});
      if (const Json* count = entry.find("context_blocks"))
        made.context_blocks = unsigned(count->integer(0, INT32_MAX));
      check(driver().cuFuncSetAttribute(
                made.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, int(shape.shared)),
            "reserve a kernel's shared memory", kExportAgain);
      for (const Json& argument : entry["args"].elements())
        made.arguments.push_back(read_argument(argument, source));
      if (made.arguments.size() > kMaxArguments)
        fail(Fault::engine, "a launch has too many arguments");
    }
    return launches;
  }

  CUfunction function(const Json& kernel, const Source& source) {
    const std::string& cubin = kernel["cubin"].string();
    std::shared_ptr<CUmod_st>& module = modules_[cubin];
    if (!module) {
      // The copy aligns a cubin, and ends PTX in a zero.
      const std::string image(source.file.tensor(cubin));
      module = own(source.device, load_module(image.data(), kExportAgain), driver().cuModuleUnload);
    }
    return find_kernel(module.get(), kernel["symbol"].string().c_str());
  }

  Argument read_argument(const Json& argument, const Source& source) {
    if (!argument.is_string())
      return {false, bits(int32_t(argument.integer(INT32_MIN, INT32_MAX)))};
    const std::string& text = argument.string();
    if (text == "null") return {false, 0};
    if (text.rfind("tensor:", 0) == 0) return {false, bits(weight(text.substr(7), source))};
    for (size_t i = 0; i < kFirstBuffer; ++i) {
      if (text == kVariableNames[i]) return {true, i};
    }
    for (size_t i = 0; i < scratch.size(); ++i) {
      if (text == "buffer:" + scratch[i].name) return {true, kFirstBuffer + i};
    }
    fail(Fault::engine, "a launch asks for '", text,
         "', which this release does not know; upgrade diffusion-rollout");
  }

  const char* weight(const std::string& name, const Source& source) {
    Buffer<char>& buffer = weights_[name];
    if (!buffer) {
      const std::string_view bytes = source.file.tensor(name);
      buffer = source.device.allocate<char>(bytes.size());
      source.stream.copy(buffer.get(), bytes.data(), bytes.size());
    }
    return buffer.get();
  }

  std::map<std::string, std::shared_ptr<CUmod_st>> modules_;
  std::map<std::string, Buffer<char>> weights_;
};

class KernelsDenoiser final : public Denoiser {
 public:
  KernelsDenoiser(std::shared_ptr<const Kernels> kernels, const Binding& binding)
      : kernels_(std::move(kernels)),
        stream_(binding.stream),
        samples_(binding.samples),
        context_frames_(binding.spec.context),
        variables_(kFirstBuffer) {
    const size_t levels = binding.levels.size();
    levels_ = binding.device.allocate<float>(levels);
    stream_.copy(levels_.get(), binding.levels.data(), levels * sizeof(float));
    variables_[kContext] = bits(binding.context);
    variables_[kX] = bits(binding.x);
    variables_[kLevels] = bits(levels_.get());
    variables_[kSteps] = levels - 1;
    variables_[kFrames] = binding.spec.future;
    variables_[kSamples] = samples_;
    for (const Scratch& buffer : kernels_->scratch) {
      const size_t bytes = buffer.per_row * binding.max_rows +
                           buffer.per_trajectory * (binding.max_rows / samples_) +
                           buffer.per_level * levels;
      const size_t floats = (bytes + 3) / 4;
      scratch_.push_back(binding.device.allocate<float>(floats));
      // A tile may read padding that none wrote. No result uses it, but a sanitizer would object.
      if (floats) stream_.fill(scratch_.back().get(), 0, floats);
      variables_.push_back(bits(scratch_.back().get()));
    }
    run(kernels_->setup, int(levels));
    stream_.wait();
  }

  void prepare(int rows) override {
    const int contexts = kernels_->causal ? rows / samples_ : rows;
    run(variant(contexts, context_frames_).prepare, contexts);
    first_step_ = true;
  }

  void ddim_step(int rows, int frames, int index, float a, float b) override {
    variables_[kFrames] = frames;
    variables_[kStep] = index;
    variables_[kA] = bits(a);
    variables_[kB] = bits(b);
    run(variant(rows, frames).step, rows);
    first_step_ = false;
  }

 private:
  const Variant& variant(int rows, int frames) const {
    const auto fits = [&](const Variant& v) {
      return v.min_rows <= rows && v.min_frames <= frames;
    };
    return *std::find_if(kernels_->variants.rbegin(), kernels_->variants.rend(), fits);
  }

  void run(const std::vector<Launch>& launches, int rows) {
    variables_[kRows] = rows;
    uint64_t values[kMaxArguments];
    void* pointers[kMaxArguments];
    for (const Launch& next : launches) {
      LaunchShape shape = next.shape;
      if (!next.blocks.empty()) shape.x = next.blocks[variables_[kFrames] - 1];
      shape.y = rows;
      variables_[kBlocks] = shape.x;
      if (next.context_blocks) {
        shape.x = shape.x * samples_ + (first_step_ ? *next.context_blocks : 0);
        shape.y = rows / samples_;
      }
      for (size_t i = 0; i < next.arguments.size(); ++i) {
        const Argument& argument = next.arguments[i];
        values[i] = argument.variable ? variables_[argument.value] : argument.value;
        pointers[i] = &values[i];
      }
      launch(next.function, shape, stream_.handle(), pointers);
    }
  }

  std::shared_ptr<const Kernels> kernels_;
  Stream& stream_;
  const int samples_, context_frames_;
  bool first_step_ = false;
  std::vector<uint64_t> variables_;
  Buffer<float> levels_;
  std::vector<Buffer<float>> scratch_;
};

std::unique_ptr<Denoiser> Kernels::bind(const Binding& binding) {
  return std::make_unique<KernelsDenoiser>(shared_from_this(), binding);
}

}  // namespace

std::shared_ptr<Backend> load_kernels(const EngineFile& file, std::shared_ptr<Device> device) {
  if (!device->is_gpu())
    fail(Fault::device, "dit.kernels runs on a GPU only; export dit.onnx for the CPU");
  Entered entered(*device);
  return file.blame([&] { return std::make_shared<Kernels>(file, *device); });
}

}  // namespace dro
