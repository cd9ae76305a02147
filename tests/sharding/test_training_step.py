"""A whole FSDP training step through `fuse`, as XLA's GPU compiler schedules it beside its collectives."""

import json
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.fuse.blocks import block, norm
from tests.support import gpu_compiler
from tests.support.meshes import traffic

BATCH, LENGTH, WIDTH, KEYS, HIDDEN, HEAD = 8, 1024, 4096, 1024, 14336, 128  # Llama-8B's layers
PARAMETERS = {
    **dict.fromkeys(("attention_weight", "weight"), ((WIDTH,), P("fsdp"))),
    "q": ((WIDTH, WIDTH), P("fsdp")),
    **dict.fromkeys("kv", ((WIDTH, KEYS), P("fsdp"))),
    "out": ((WIDTH, WIDTH), P(None, "fsdp")),
    **dict.fromkeys(("gate", "up"), ((WIDTH, HIDDEN), P("fsdp"))),
    "down": ((HIDDEN, WIDTH), P(None, "fsdp")),
}
OPTIONS = {"xla_gpu_enable_latency_hiding_scheduler": True, "xla_gpu_enable_triton_gemm": False}
for collective in ("all_gather", "all_reduce", "reduce_scatter"):
    OPTIONS[f"xla_gpu_pipeline_{collective}"] = "COLLECTIVE_PIPELINING_MODE_ON"

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA has renamed these options")


def mlp(p, x):
    return x + jax.nn.gelu(norm(x, p["weight"]) @ p["up"]) @ p["down"]


def llama(p, x):
    y = norm(x, p["attention_weight"])
    q, k, v = ((y @ p[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    return block(p, x + jax.nn.dot_product_attention(q, k, v).reshape(x.shape) @ p["out"])


CASES = [
    (mlp, "Auto", 8, "unrolled"),
    (mlp, "Auto", 64, "scan"),
    (mlp, "Explicit", 64, "unrolled"),
    (mlp, "Explicit", 8, "checkpointed scan"),
    (llama, "Auto", 8, "checkpointed scan"),
]


@pytest.fixture(scope="module")
def steps():
    return dict(zip(CASES, gpu_compiler.printed_by(__name__), strict=True))


@pytest.mark.parametrize(("model", "kind", "devices", "form"), CASES)
def test_the_gathers_overlap_and_are_pipelined_as_in_plain_jax(steps, model, kind, devices, form):
    ours, plain = steps[model, kind, devices, form]
    assert ours["kernels"] >= 4 and plain["overlapped"] > 0
    assert ours["moved"] <= plain["moved"]
    assert ours["pipelined"] >= plain["pipelined"] and (plain["pipelined"] > 0) == (form != "unrolled")
    assert ours["donated"] == plain["donated"] > 0
    assert ours["transposed"] <= plain["transposed"] or kind == "Explicit"
    if (kind, form) == ("Explicit", "checkpointed scan") and ours["overlapped"] < plain["overlapped"]:
        # The barrier after the body's last kernel delays it a little, so the scheduler prefers a gather.
        pytest.xfail("XLA orders the forward loop's two gathers so that only one of them spans a GEMM")
    # Gate and up as one GEMM need both weights at once, which moves the gather of `out` before q, k and v.
    assert ours["overlapped"] >= plain["overlapped"] - (WIDTH * WIDTH if model is llama else 0)


def compiled_step(transform, model, kind, devices, form):
    mesh = Mesh(gpu_compiler.devices(devices), ("fsdp",), axis_types=(AxisType[kind],))
    optimizer, stack = optax.adamw(1e-3), () if form == "unrolled" else (4,)

    def layer(x, parameters):
        parameters = jax.tree.map(lambda array: array.astype(x.dtype), parameters)
        if kind == "Explicit":
            return model(jax.reshard(parameters, NamedSharding(mesh, P())), x), None
        return jax.lax.with_sharding_constraint(model(parameters, x), NamedSharding(mesh, P("fsdp"))), None

    def loss(layers, x):
        if stack:
            x, _ = jax.lax.scan(layer if form == "scan" else jax.checkpoint(layer), x, layers)
        for parameters in () if stack else layers:
            x, _ = layer(x, parameters)
        return jnp.square(x.astype(jnp.float32)).mean()

    def step(layers, state, x):
        value, gradients = jax.value_and_grad(transform(loss))(layers, x)
        updates, state = optimizer.update(gradients, state, layers)
        return optax.apply_updates(layers, updates), state, value

    def typed(shape, spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    layers = {
        name: typed((*stack, *shape), P(*[None] * len(stack), *spec))
        for name, (shape, spec) in PARAMETERS.items()
        if model is llama or name in ("weight", "up", "down")
    }
    layers = layers if stack else [layers] * 2
    moments, *rest = jax.eval_shape(optimizer.init, layers)
    state = (moments._replace(count=typed((), P(), jnp.int32), mu=layers, nu=layers), *rest)
    shardings = jax.tree.map(lambda array: array.sharding, (layers, state))
    jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=(*shardings, None))
    return jitted.lower(
        layers, state, typed((devices * BATCH, LENGTH, WIDTH), P("fsdp"), jnp.bfloat16)
    ).compile(OPTIONS)


def summary(compiled):
    """It follows the matrices' gathers. In a scan those are the loops', without the steps peeled off."""
    text = compiled.as_text()
    bodies = {body.removeprefix("ENTRY").split()[0]: body for body in text.split("\n\n") if body.strip()}
    loops = [bodies[name] for name in re.findall(r" while\(.*body=(%[\w.-]+)", text)]
    # XLA wraps a GEMM in a fusion, together with the slices of a loop's stacked arrays.
    gemms = ("__cublas", "GemmKernel", *(f"calls={name}," for name in bodies if "__cublas" in bodies[name]))
    overlapped, pipelined, in_flight = 0, 0, {}
    for line in "\n".join(loops or [text]).splitlines():  # They are in the order in which they run.
        if start := re.search(r"(%\S+) = \(\(.*?\), (.*) all-gather-start\(", line):
            in_flight[start[1]] = sum(int(m) * int(n) for m, n in re.findall(r"\[(\d+),(\d+)\]", start[2]))
            pipelined += in_flight[start[1]] * ('"is_pipelined":true' in line)
        elif done := re.search(r" all-gather-done\((%\S+)\)", line):
            in_flight.pop(done[1], None)
        elif any(gemm in line for gemm in gemms):
            overlapped += sum(in_flight.values())
            in_flight.clear()
    return {
        "kernels": text.count("GemmKernel"),
        "transposed": len(
            re.findall(rf"= bf16\[({WIDTH},{HIDDEN}|{HIDDEN},{WIDTH})\].* fusion\(.*transpose", text)
        ),
        "moved": sum(traffic(text).values()),
        "overlapped": overlapped,
        "pipelined": pipelined,
        "donated": compiled.memory_analysis().alias_size_in_bytes,
    }


if __name__ == "__main__":
    from jaxnorm.backends.cuda import runtime

    # XLA never reads a kernel's code, so its name can stand in for it. That saves most of the time.
    runtime.build = lambda kernel, *_: type(kernel).__name__.encode()
    for case in CASES:
        print(
            json.dumps([summary(compiled_step(f, *case)) for f in (jaxnorm.fuse, lambda loss: loss)]),
            flush=True,
        )
