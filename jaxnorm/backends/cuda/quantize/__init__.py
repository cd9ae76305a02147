"""The kernel of `jaxnorm.quantize`."""
