"""A matrix product with an epilogue."""
