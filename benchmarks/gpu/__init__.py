"""`python -m benchmarks.gpu`: all that is worth learning on a GPU, in order of value."""
