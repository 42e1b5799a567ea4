"""PDE solvers that make data to train and test on. `training.simulate` is their command."""
