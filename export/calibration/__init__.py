"""The parts of `export.calibrate`: choosing the sampling settings, and fitting what to trust."""
