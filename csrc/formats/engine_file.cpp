#include "formats/engine_file.h"

#include <array>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>

#include "formats/protobuf.h"

namespace dro {
namespace {

constexpr std::string_view kKey = "diffusion_rollout";
constexpr std::string_view kPlanMarker = "{\"diffusion_rollout\":";
constexpr uintmax_t kMaxFileSize = uintmax_t(1) << 31;  // protobuf's limit

std::string_view onnx_metadata(std::string_view model) {
  constexpr uint64_t kMetadataProps = 14, kEntryKey = 1, kEntryValue = 2;
  std::optional<std::string_view> found;
  for (const Field& entry : fields(model)) {
    if (entry.number == kMetadataProps && field(entry.content, kEntryKey).content == kKey)
      found = field(entry.content, kEntryValue).content;
  }
  if (!found) {
    fail(Fault::engine, "this ONNX file has no '", kKey,
         "' metadata; docs/reference/formats.md shows how to add it");
  }
  return *found;
}

}  // namespace

uint32_t crc32(std::string_view data, uint32_t before) {
  static const auto table = [] {
    std::array<uint32_t, 256> entries{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
      entries[byte] = crc;
    }
    return entries;
  }();
  uint32_t crc = ~before;
  for (const uint8_t byte : data) crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8;
  return ~crc;
}

EngineFile::EngineFile(const std::string& path) : path(path) {
  blame([&] {
    read();
    find_metadata();
    verify_checksum();
    spec = Spec(metadata);
  });
}

void EngineFile::read() {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) fail(Fault::engine, error.message(), "; `diffusion-rollout export` builds engines");
  if (size >= kMaxFileSize)
    fail(Fault::engine, "it is 2 GiB or larger, which no engine is; check the path");
  data.resize(size);
  if (!std::ifstream(path, std::ios::binary).read(data.data(), size)) {
    fail(Fault::engine, "it cannot be read; check its permissions");
  }
}

void EngineFile::find_metadata() {
  std::string_view bytes = data, text;
  // safetensors opens with its header's size in 64 bits, and ONNX with its first field's tag.
  if (bytes.size() > 8 && bytes.substr(4, 5) == std::string_view("\0\0\0\0{", 5)) {
    kind = EngineKind::kernels;
    uint64_t header_size = 0;
    std::memcpy(&header_size, take(bytes, 8).data(), 8);
    std::string_view header = take(bytes, header_size);
    tensors_offset_ = 8 + header_size;
    tensors_ = Json::read_front(header);
    const Json* entries = tensors_.find("__metadata__");
    if (!entries || !entries->find(kKey)) {
      fail(Fault::engine,
           "it is a checkpoint or another file of weights; build an engine with `diffusion-rollout "
           "export ",
           path, " --output dit.onnx`");
    }
    text = (*entries)[kKey].string();
  } else if (bytes.substr(0, 1) == "\x08") {
    kind = EngineKind::onnx;
    text = onnx_metadata(bytes);
  } else if (const size_t start = bytes.find(kPlanMarker); start != bytes.npos) {
    kind = EngineKind::plan;
    text = bytes.substr(start);
  } else {
    fail(Fault::engine, "it is damaged, or `diffusion-rollout export` did not write it");
  }
  metadata = Json::read_front(text);
  metadata_text = text;
}

void EngineFile::verify_checksum() const {
  const Json* entry = metadata.find("checksum");
  if (!entry) return;
  constexpr std::string_view kPrefix = "crc32:", kZeros = "00000000";
  const std::string& stated = entry->string();
  const std::string_view covered = kind == EngineKind::plan ? metadata_text : data;
  const size_t start = covered.find(stated);
  if (stated.size() != kPrefix.size() + kZeros.size() || start == covered.npos) damaged();
  uint32_t expected = 0;
  std::from_chars(stated.data() + kPrefix.size(), stated.data() + stated.size(), expected, 16);
  const uint32_t front = crc32(kZeros, crc32(covered.substr(0, start + kPrefix.size())));
  if (crc32(covered.substr(start + stated.size()), front) != expected) damaged();
}

std::string_view EngineFile::tensor(std::string_view name) const {
  const std::string_view bytes = std::string_view(data).substr(tensors_offset_);
  const auto& offsets = tensors_[name]["data_offsets"].elements();
  if (offsets.size() != 2) damaged();
  const int64_t begin = offsets[0].integer(0, bytes.size());
  return bytes.substr(begin, offsets[1].integer(begin, bytes.size()) - begin);
}

}  // namespace dro
