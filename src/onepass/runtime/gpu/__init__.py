"""What the Triton kernels of every family share."""
