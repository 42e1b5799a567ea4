// What to tell a user whose GPU cannot run the engine at hand.
#pragma once

#include "device/device.h"

namespace dro {

// The engine that needs no TensorRT on this GPU.
inline const char* other_engine(const Device& gpu) {
  return gpu.major >= 8
             ? "export dit.kernels"
             : "export dit.onnx, which runs on the CPU, and on this GPU with onnxruntime-gpu";
}

}  // namespace dro
