"""What the ops need to know about the trace around them.

Unlike plain variables, these contexts are part of jit's cache key. JAX wants them made before anything is
traced, so `import jaxnorm` loads this module.
"""

import jax

# While `explain` runs, what it has asked of lowering. Otherwise None.
explaining = jax.make_user_context(default_value=None)
# Inside an op's own derivative, other ops take the derivatives of their references.
inside_derivative = jax.make_user_context(default_value=False)
