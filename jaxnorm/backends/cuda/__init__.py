"""CuTeDSL kernels for NVIDIA GPUs. Only `backend` and `device` can be imported without CuTeDSL."""
