"""Pieces of Triton that both models' kernels use."""
