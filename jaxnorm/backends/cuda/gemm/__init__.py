"""The GEMM kernel. Only `backend`, `config` and the two tunings can be imported without CuTeDSL."""
