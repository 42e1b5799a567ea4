#include "formats/onnx_passes.h"

#include <algorithm>
#include <set>

#include "formats/protobuf.h"

namespace dro {
namespace {

// The numbers of the fields in onnx.proto.
enum Model { kGraph = 7, kMetadataProps = 14 };
enum Graph { kNode = 1, kInitializer = 5, kInput = 11, kOutput = 12, kValueInfo = 13 };
enum Node { kNodeInput = 1, kNodeOutput = 2 };
enum Tensor { kTensorName = 8 };
enum Value { kName = 1, kType = 2, kTensorType = 1, kElement = 1, kShape = 2, kDimValue = 1 };
constexpr uint64_t kFloat32 = 1, kMaxCacheSize = uint64_t(1) << 31;
constexpr std::string_view kPrefix = "cache.";

// Tensors' descriptions, as ValueInfoProto.
using Values = std::vector<std::string_view>;

std::string_view name_of(std::string_view value) { return field(value, kName).content; }

std::vector<Field> graph_of(const EngineFile& file) {
  return fields(field(file.data, kGraph).content);
}

Values cache_values(const std::vector<Field>& graph) {
  Values values;
  for (const Field& f : graph) {
    if (f.number == kValueInfo && name_of(f.content).substr(0, kPrefix.size()) == kPrefix)
      values.push_back(f.content);
  }
  return values;
}

std::string_view port(const std::vector<Field>& graph, uint64_t side, std::string_view name) {
  for (const Field& f : graph) {
    if (f.number == side && name_of(f.content) == name) return f.content;
  }
  fail(Fault::engine, "its graph has no '", name, "'");
}

// The model with just the nodes and weights that lead from `inputs` to `outputs`.
std::string cut(const EngineFile& file, const Values& inputs, const Values& outputs) {
  std::set<std::string_view> given{""}, needed;  // an optional input that is left out has no name
  for (const auto value : inputs) given.insert(name_of(value));
  for (const auto value : outputs) needed.insert(name_of(value));
  std::vector<Field> graph = graph_of(file);
  std::vector<std::string_view> nodes;
  for (auto node = graph.rbegin(); node != graph.rend(); ++node) {  // they are in topological order
    if (node->number != kNode) continue;
    const std::vector<Field> parts = fields(node->content);
    const auto is_needed = [&](const Field& f) {
      return f.number == kNodeOutput && needed.count(f.content);
    };
    if (std::none_of(parts.begin(), parts.end(), is_needed)) continue;
    nodes.push_back(node->whole);
    for (const Field& f : parts) {
      if (f.number == kNodeInput && !given.count(f.content)) needed.insert(f.content);
    }
  }

  std::string kept, model;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) kept += *node;
  for (const Field& f : graph) {
    const bool replaced =
        f.number == kNode || f.number == kInput || f.number == kOutput || f.number == kValueInfo;
    if (f.number == kInitializer ? needed.count(field(f.content, kTensorName).content) : !replaced)
      kept += f.whole;
  }
  for (const auto value : inputs) append_field(kept, kInput, value);
  for (const auto value : outputs) append_field(kept, kOutput, value);
  for (const Field& f : fields(file.data)) {
    if (f.number != kGraph && f.number != kMetadataProps) model += f.whole;
  }
  append_field(model, kGraph, kept);
  return model;
}

}  // namespace

std::vector<CacheTensor> onnx_cache(const EngineFile& file) {
  std::vector<CacheTensor> cache;
  if (file.kind != EngineKind::onnx || !file.spec.causal) return cache;
  for (const auto value : cache_values(graph_of(file))) {
    const auto type = field(field(value, kType).content, kTensorType).content;
    const std::vector<Field> axes = fields(field(type, kShape).content);
    CacheTensor tensor{std::string(name_of(value)), {}, 1};
    bool usable = field(type, kElement).integer == kFloat32 && !axes.empty();
    for (size_t axis = 1; usable && axis < axes.size(); ++axis) {
      const uint64_t size = field(axes[axis].content, kDimValue).integer;
      usable = size > 0 && size <= kMaxCacheSize / tensor.size;
      tensor.shape.push_back(int64_t(size));
      tensor.size *= size;
    }
    if (!usable) {
      fail(Fault::engine, "its tensor '", tensor.name,
           "' must be float32, with a fixed size along every axis but the first");
    }
    cache.push_back(tensor);
  }
  return cache;
}

std::string onnx_encode_pass(const EngineFile& file) {
  const std::vector<Field> graph = graph_of(file);
  return cut(file, {port(graph, kInput, "context")}, cache_values(graph));
}

std::string onnx_denoise_pass(const EngineFile& file) {
  if (onnx_cache(file).empty()) return file.data;
  const std::vector<Field> graph = graph_of(file);
  Values inputs = cache_values(graph);
  inputs.insert(inputs.begin(), {port(graph, kInput, "x"), port(graph, kInput, "level")});
  return cut(file, inputs, {port(graph, kOutput, "v")});
}

}  // namespace dro
