"""The Hopper GEMM. Only `backend`, `config` and the two tunings can be imported without CuTeDSL."""
