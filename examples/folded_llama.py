"""The model of `llama.py`, run as folded chains of its own layers. See `help(jaxnorm.fold)`."""

import functools

import jax.numpy as jnp
from llama import Llama, attention

from jaxnorm.flax.nnx import LinearNormLinear, NormLinear, SwiGLU


class FoldedLlama(Llama):
    """A chain runs from the last layer of one branch to the first layers of the next."""

    def __call__(self, tokens):
        chain = functools.partial(LinearNormLinear, fold=True)
        openings = [(block.attention_norm, (block.q, block.k, block.v)) for block in self.blocks]
        openings.append((self.norm, self.head))
        x = self.embed(tokens).astype(self.dtype)
        projected, x = NormLinear(*openings[0])(self.constrain(x))
        for block, following in zip(self.blocks, openings[1:], strict=True):
            attended = attention(*projected, block.head_width)
            hidden, x = chain(block.out, block.mlp_norm, SwiGLU(block.gate, block.up))(attended, x)
            projected, x = chain(block.down, *following)(hidden, self.constrain(x))
        return projected.astype(jnp.float32)
