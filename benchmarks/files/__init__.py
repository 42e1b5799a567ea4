"""`python -m benchmarks.files`: the speed and memory of reading and writing."""
