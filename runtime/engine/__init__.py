"""An open engine: what it says of its model, the controller that drives it, and its results."""
