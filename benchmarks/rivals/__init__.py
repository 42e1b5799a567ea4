"""The same rollout in PyTorch, OpenVINO, ONNX Runtime and TensorRT, without our runtime."""
