"""Norms with their neighbours: a gate, an add, a second norm or a rotation, in one kernel."""
