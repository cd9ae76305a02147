"""The third stage of `fuse`, while lowering: cheap work joins the GEMMs and the norms."""
