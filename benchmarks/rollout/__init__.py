"""`python -m benchmarks.rollout`: the speed of our engines beside their rivals, and its report."""
