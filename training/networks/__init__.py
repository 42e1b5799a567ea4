"""The PyTorch networks: the paper's DiT, its compact form, and how their sizes are chosen."""
