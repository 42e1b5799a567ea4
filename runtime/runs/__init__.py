"""Whole runs, from an input to an output file: ensembles, MPI ranks, and resuming."""
