"""`fuse`, which finds work for the kernels in an unchanged function. docs/fuse.md shows its steps."""
