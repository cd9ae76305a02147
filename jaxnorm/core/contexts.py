"""What the ops need to know about the trace around them.

Unlike plain variables, these contexts are part of jit's cache key. JAX wants them made before anything is
traced, so `import jaxnorm` loads this module.
"""

import jax

# While `explain` runs, what it has asked of lowering. Otherwise None.
explaining = jax.make_user_context(default_value=None)
# One `custom_vjp` inside another's rules would rule out forward over reverse mode.
inside_derivative = jax.make_user_context(default_value=False)
