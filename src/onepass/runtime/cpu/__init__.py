"""What the Numba kernels of every family share."""
