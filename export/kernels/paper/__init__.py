"""The kernels of the paper's model, and the TensorRT plugins that are made of them."""
