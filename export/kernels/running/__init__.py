"""Running the kernels without the core, to check and time them: on a GPU, or interpreted."""
