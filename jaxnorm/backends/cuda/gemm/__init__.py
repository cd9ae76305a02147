"""The Hopper GEMM. Only `backend` and `config` can be imported without CuTeDSL."""
