"""The public operations: argument checks, derivatives, batching and lowering."""
