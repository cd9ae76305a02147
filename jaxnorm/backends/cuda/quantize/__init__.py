"""The kernels of `jaxnorm.quantize`, and of the casts of FP8 training."""
