"""The public operations, each with its argument checks, derivative, batching and kernel call."""
