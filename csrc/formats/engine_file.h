// An engine file, recognised by its content and checked against its checksum
// (docs/reference/formats.md).
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/error.h"
#include "formats/json.h"
#include "formats/spec.h"

namespace dro {

enum class EngineKind { onnx, kernels, plan };

// The CRC-32 of `data`, continuing from that of the bytes before it.
uint32_t crc32(std::string_view data, uint32_t before = 0);

class EngineFile {
 public:
  explicit EngineFile(const std::string& path);

  // The bytes of one of a dit.kernels file's tensors.
  std::string_view tensor(std::string_view name) const;

  // Runs `read`, and puts this file's name in front of any engine fault that it reports.
  template <class Read>
  auto blame(Read read) const {
    try {
      return read();
    } catch (const Error& error) {
      if (error.fault != Fault::engine) throw;
      fail(Fault::engine, "cannot use the engine ", path, ": ", error.what());
    }
  }

  std::string path, data, metadata_text;
  EngineKind kind = EngineKind::onnx;
  Json metadata;
  Spec spec;

 private:
  void read();
  void find_metadata();
  void verify_checksum() const;

  Json tensors_;
  size_t tensors_offset_ = 0;
};

}  // namespace dro
