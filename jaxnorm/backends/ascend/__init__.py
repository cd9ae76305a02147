"""The Ascend 950 back end: TileLang kernels behind the C++ XLA FFI handler in `ffi/`."""
