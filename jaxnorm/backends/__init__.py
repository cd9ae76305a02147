"""What computes a call: the jax.numpy reference, and the kernels of each accelerator."""
