"""From the jaxpr of a GEMM's epilogue to a program that a kernel can run. Plain Python, with no GPU."""
