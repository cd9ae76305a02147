from functools import partial

import jax
import numpy as np

from benchmarks import fold, transformer
from tests.fold import model


def test_the_folded_transformer_is_flaxs(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")  # cuDNN's attention has no float32
    rng, shapes = (
        np.random.default_rng(0),
        transformer.Model(16, 24, 2, 1, sequence=16, head_width=8).inputs(),
    )
    inputs = jax.tree.map(lambda leaf: np.float32(rng.normal(leaf.mean, leaf.scale, leaf.shape)), shapes)
    ours = fold.gradient("jaxnorm", partial(fold.loss, fold=True))
    theirs = transformer.gradient("flax", transformer.flax_norm)
    model.assert_close(jax.jit(ours.function)(*inputs), jax.jit(theirs.function)(*inputs))
