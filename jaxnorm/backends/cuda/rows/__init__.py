"""The row kernel, which runs a `RowProgram`. It is built from the norm kernels' parts."""
