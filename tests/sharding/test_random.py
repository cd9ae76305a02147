"""Seeded random meshes, shapes, broadcasts and shardings, even and uneven."""

import math
import os
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.support import layers
from tests.support.meshes import Run, assert_close, normal, on_reference, placed, with_gradients

SEEDS = int(os.environ.get("JAXNORM_TEST_SEEDS", 30))
MESH_SHAPES = [(8,), (2, 4), (4, 2), (2, 2, 2), (3, 2), (6,), (7,), (1, 4), (2, 2)]


def make_mesh(sizes, explicit):
    return Mesh(
        np.array(jax.devices("cpu")[: math.prod(sizes.values())]).reshape(*sizes.values()),
        tuple(sizes),
        axis_types=tuple(AxisType.Explicit if name in explicit else AxisType.Auto for name in sizes),
    )


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_a_norm_and_a_gemm_on_a_random_auto_mesh(emulated, any_size_pays, seed):
    """Each array is sharded on its own, so XLA must often reshard, and the kernels must often decline."""
    rng = random.Random(seed)
    sizes = dict(zip("abc", rng.choice([shape for shape in MESH_SHAPES if shape != (7,)]), strict=False))
    mesh, ways = make_mesh(sizes, ()), math.prod(sizes.values())
    shapes = [(ways, ways, 8 * ways), (8 * ways,), (8 * ways, 16 * ways), (16 * ways,), (ways, 4)]

    def spec(shape):
        entries = [[] for _ in shape]
        for name in rng.sample(list(sizes), rng.randint(0, len(sizes))):
            rng.choice([entry for entry, n in zip(entries, shape, strict=True) if n % ways == 0]).append(name)
        return P(*(tuple(names) or None for names in entries))

    def layer(norm, gemm, x, weight, kernel, bias, table):
        def epilogue(acc):
            groups = (acc / 8 + bias).reshape(ways, ways, -1, 4) * table[:, None]
            return jnp.tanh(groups).reshape(acc.shape), groups.sum(-1)

        return gemm(norm(x, weight), kernel, epilogue)

    arrays = [array.astype(jnp.bfloat16) for array in normal(*shapes)]
    arguments = placed(mesh, arrays, list(map(spec, shapes)))
    ours = Run(with_gradients(partial(layer, jaxnorm.rms_norm, jaxnorm.flex_gemm)), *arguments)
    plain = Run(with_gradients(partial(layer, layers.plain_norm, layers.plain_gemm)), *arrays)
    for got, wanted in zip(*map(jax.tree.leaves, (ours.results, plain.results)), strict=True):
        assert np.linalg.norm(np.float64(got) - np.float64(wanted)) <= 2**-5 * np.linalg.norm(
            np.float64(wanted)
        )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_sharding(kernels, seed):
    rng = random.Random(seed)
    sizes = dict(zip("abc", rng.choice(MESH_SHAPES), strict=False))
    explicit = {name for name in sizes if rng.random() < 0.3}
    mesh = make_mesh(sizes, explicit)

    rank = rng.randint(1, 3)
    entries = [[] for _ in range(rank)]
    for name in sorted(sizes, key=lambda name: name not in explicit):  # JAX wants Explicit axes major
        if rng.random() < 0.9:
            rng.choice(entries).append(name)
    spec = P(*(tuple(names) or None for names in entries))
    shards = [math.prod(sizes[name] for name in names) for names in entries]
    stored = [ways * rng.randint(1, 4) for ways in shards]
    # Slicing is what makes shards uneven, and it leaves real numbers in their padding.
    lead = [
        rng.randint((extent + 1) // 2, extent) if not explicit & set(names) and rng.random() < 0.5 else extent
        for extent, names in zip(stored, entries, strict=True)
    ]
    parameters = [(*(n if rng.random() < 0.2 else 1 for n in lead), 8) for _ in range(rng.randint(1, 2))]
    norm = rng.choice([jaxnorm.fused_add_rms_norm, jaxnorm.fused_add_layer_norm])
    pinned = not explicit and rng.random() < 0.7

    def function(x, residual, *parameters):
        x, residual = (array[tuple(map(slice, lead))] for array in (x, residual))
        if pinned:
            x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
        return norm(x, residual, *parameters)

    arrays, both = normal((*stored, 8), (*stored, 8), *parameters), with_gradients(function)
    run = Run(both, *placed(mesh, arrays, [spec, spec, P(), P()][: len(arrays)]))
    assert_close(run.results, on_reference(both, *arrays))
    assert run.work.launches == 2 * mesh.size
    if lead == stored:
        assert run.work.rows == 2 * mesh.size * math.prod(lead) // math.prod(shards)
