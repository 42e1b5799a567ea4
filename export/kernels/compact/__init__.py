"""The kernels of the compact model: its trunk runs in `prepare`, and its tail in `step`."""
