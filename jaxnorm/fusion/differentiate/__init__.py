"""The second stage of `fuse`: a derivative, a `vmap` or a checkpoint turns each region into others."""
