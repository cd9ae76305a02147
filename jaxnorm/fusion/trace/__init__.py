"""The first stage of `fuse`, while tracing: it cuts out regions, and finds norms and losses."""
