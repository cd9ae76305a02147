"""The Hopper GEMM. Only `backend`, `config` and `tuning` can be imported without CuTeDSL."""
