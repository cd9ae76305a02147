"""Plain jax.numpy: the fallback on every platform, and the definition of every result."""
