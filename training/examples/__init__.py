"""From trajectories to training examples, and what a model learns about its data on the way."""
