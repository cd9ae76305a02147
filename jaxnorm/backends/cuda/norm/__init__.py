"""The norm kernels: one forward and one backward, built from shared steps."""
