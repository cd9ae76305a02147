"""Compiles the jaxpr of an epilogue to a `Program` that a kernel can run. Plain Python, with no GPU."""
