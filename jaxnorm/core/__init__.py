"""What all ops share: the primitive and its rules, the planner, lowering, meshes and `explain`."""
