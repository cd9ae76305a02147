"""`fuse`, which finds work for the kernels in an unchanged function, in three stages.

They are `trace/`, `differentiate/` and `absorb/`. The files beside them hold what the stages share.
"""
