"""What only Hopper has: the wgmma main loops, and the roles of a block's warps."""
