"""The six norms, as one spec and two primitives."""
