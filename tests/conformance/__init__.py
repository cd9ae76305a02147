"""One suite that every back end must pass, against float64 NumPy."""
