"""Under `fuse`, each device runs gate and up as one GEMM on its own rows and columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.support.meshes import Run, assert_close, make_mesh, normal, placed

pytestmark = pytest.mark.usefixtures("any_size_pays")

BATCH, LENGTH, WIDTH, HIDDEN = 8, 4, 32, 288
ALL = ("a", "b")
# The mesh axes that shard the batch, a weight's width, and its hidden axis.
SCHEMES = {"data": (ALL, None, None), "fsdp": (ALL, ALL, None), "fsdp and tensor": ("a", "a", "b")}
# Each weight's axes, and the products of gate and up.
SPELLINGS = {
    "two weights": (("df", "df"), lambda dot, x, gate, up: (dot("df", "", x, gate), dot("df", "", x, up))),
    "packed first": (("cdf",), lambda dot, x, both: jnp.unstack(dot("cdf", "c", x, both), axis=2)),
    "packed inside": (("dcf",), lambda dot, x, both: jnp.unstack(dot("dcf", "c", x, both), axis=2)),
}


def gated_layer(spelling, scheme, mesh, sizes):
    """The layer's loss, and the shapes and shardings of its arguments."""
    (batch, width, hidden), (weights, project) = SCHEMES[scheme], SPELLINGS[spelling]

    def sharded(axes, **own):
        return NamedSharding(mesh, P(*(({"b": batch, "f": hidden} | own).get(axis) for axis in axes)))

    def product(formula, *operands):
        wanted = sharded(formula.partition("->")[2])
        if mesh.explicit_axes:
            return jnp.einsum(formula, *operands, out_sharding=wanted)
        return jax.lax.with_sharding_constraint(jnp.einsum(formula, *operands), wanted)

    def loss(x, down, *arrays):
        gate, up = project(lambda axes, c, *pair: product(f"btd,{axes}->bt{c}f", *pair), x, *arrays)
        y = x + product("btf,fd->btd", jax.nn.silu(gate) * up, down)
        return jnp.square(y.astype(jnp.float32)).mean()

    shapes = [[(sizes | {"c": 2})[axis] for axis in axes] for axes in ("btd", "fd", *weights)]
    return loss, shapes, [sharded("btd"), *(sharded(axes, d=width) for axes in ("fd", *weights))]


def gradient(loss, count):
    return jax.value_and_grad(loss, tuple(range(count)))


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_gate_and_up_are_one_gemm_on_each_device(emulated, spelling, scheme, kind):
    mesh = make_mesh(kind, (4, 2))
    loss, shapes, shardings = gated_layer(spelling, scheme, mesh, dict(b=BATCH, t=LENGTH, d=WIDTH, f=HIDDEN))
    arrays = jax.device_put([(array / 4).astype(jnp.bfloat16) for array in normal(*shapes)], shardings)
    with jax.set_mesh(mesh):
        ours, plain = (
            Run(gradient(function, len(arrays)), *arrays, out_shardings=(None, tuple(shardings)))
            for function in (jaxnorm.fuse(loss), loss)
        )
    for got, wanted in zip(*map(jax.tree.leaves, (ours.results, plain.results)), strict=True):
        assert np.linalg.norm(np.float64(got) - wanted) <= 2**-6 * np.linalg.norm(np.float64(wanted))
    assert sum(ours.traffic.values()) <= sum(plain.traffic.values()), (ours.traffic, plain.traffic)
    rows, columns = (2 * LENGTH, HIDDEN // 2) if "tensor" in scheme else (LENGTH, HIDDEN)
    assert (rows, 2, columns, WIDTH) in {(c.rows, c.program.halves, c.cols, c.k) for c in emulated}


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_weight_is_read_as_its_gather_leaves_it(emulated, axis, transpose_b):
    """The axis that XLA gathers along is outermost in memory."""
    x, weight = (
        array.astype(jnp.bfloat16) for array in normal((16, 32), (64, 32) if transpose_b else (32, 64))
    )
    mesh = make_mesh("auto")
    arguments = placed(mesh, [x, weight], [P(ALL), P(*[None] * axis, ALL)])
    run = Run(
        lambda x, weight: jaxnorm.flex_gemm(x, weight, jnp.abs, transpose_b=transpose_b),
        *arguments,
        out_shardings=arguments[0].sharding,
    )
    assert_close(run.results, np.abs(np.float32(x) @ np.float32(weight.T if transpose_b else weight)))
    assert [call.terms[0].b.k_major for call in emulated] == [transpose_b != bool(axis)]
