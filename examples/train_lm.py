"""Trains a small Llama-style model on the bytes of a text, by default Python's own standard library.

The model is ordinary Flax, and its loss goes through `jaxnorm.fuse`.

python examples/train_lm.py
python examples/train_lm.py --experts 8
python examples/train_lm.py --fp8 --width 2048 --batch 32 --length 256
python examples/train_lm.py --mesh data=2,fsdp=2,tensor=2
python examples/train_lm.py --backend cuda reference --losses losses.json
"""

import argparse
import functools
import json
import math
import statistics
import sysconfig
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from folded_llama import FoldedLlama
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from llama import Llama
from tqdm import tqdm

import jaxnorm
import jaxnorm.flax.nnx

MESH_AXES = ("data", "fsdp", "sequence", "tensor")
TOKENS = P(("data", "fsdp"), "sequence")
# Tensor parallelism splits the features inside each branch: its first layers by column, and its last by row.
LAYER_SPECS = dict.fromkeys(("q", "k", "v", "gate", "up"), P("fsdp", "tensor"))
LAYER_SPECS |= dict.fromkeys(("out", "down"), P("tensor", "fsdp"))
NORMS = {
    "fuse": "Flax's layers, through jaxnorm.fuse (the default)",
    "jaxnorm": "jaxnorm's norm layers",
    "folded": "jaxnorm's folded chains, through jaxnorm.fuse",
    "flax": "Flax's layers alone",
}


def positive(text):
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def mesh_sizes(text):
    given = dict(entry.partition("=")[::2] for entry in text.split(","))
    if not given.keys() <= set(MESH_AXES):
        raise argparse.ArgumentTypeError(f"the axes are {', '.join(MESH_AXES)}, got {text!r}")
    return tuple(positive(given.get(axis, "1")) for axis in MESH_AXES)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="the file to train on")
    for name, default in {"steps": 400, "batch": 16, "length": 96, "width": 128, "layers": 2}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default {default}")
    parser.add_argument("--experts", type=positive, help="makes each MLP a mixture of so many experts")
    parser.add_argument("--fp8", action="store_true", help="lets fuse run the large GEMMs in FP8")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches; default 0")
    meanings = "\n".join(f"{name}: {meaning}" for name, meaning in NORMS.items())
    parser.add_argument("--norm", choices=NORMS, default="fuse", help=meanings)
    parser.add_argument(
        "--mesh", type=mesh_sizes, default="data=1", help="such as data=2,sequence=2,tensor=2"
    )
    parser.add_argument(
        "--backend",
        nargs="+",
        choices=("auto", "cuda", "ascend", "reference"),
        default=["auto"],
        help="with several, trains on each and compares the losses",
    )
    parser.add_argument("--losses", type=Path, help="a JSON file for each back end's loss at each step")
    options = parser.parse_args(arguments)
    if options.experts and options.norm == "folded":
        parser.error("--norm folded needs dense layers, so it cannot go with --experts")
    if options.fp8 and options.norm not in ("fuse", "folded"):
        parser.error(f"--fp8 is an option of jaxnorm.fuse, which --norm {options.norm} does not use")

    data, fsdp, sequence, tensor = options.mesh
    for name, divisor in {
        "batch": data * fsdp,
        "length": sequence,
        "width": math.lcm(32, fsdp, tensor),
    }.items():
        if getattr(options, name) % divisor:
            parser.error(f"--{name} must be a multiple of {divisor}, got {getattr(options, name)}")
    files = [options.text] if options.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)
    except OSError as error:
        parser.error(f"cannot read the text: {error}")
    if text.size <= options.length:
        parser.error(f"the text must be longer than --length {options.length}, got {text.size} bytes")
    return options, text


def make_mesh(sizes):
    count = math.prod(sizes)
    if jax.config.jax_num_cpu_devices < 0:  # without an accelerator, the CPU stands in for each device
        jax.config.update("jax_num_cpu_devices", count)
    if jax.device_count() < count:
        raise SystemExit(f"--mesh needs {count} devices, and JAX finds {jax.device_count()}.")
    return jax.make_mesh(sizes, MESH_AXES, (AxisType.Auto,) * len(sizes), devices=jax.devices()[:count])


def make_model(options, mesh, norm):
    def constrain(x):
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, TOKENS)) if mesh.size > 1 else x

    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    model_class = FoldedLlama if norm == "folded" else Llama
    model = model_class(
        options.width,
        options.layers,
        dtype=dtype,
        rngs=nnx.Rngs(options.seed),
        constrain=constrain,
        experts=options.experts,
    )
    return jaxnorm.flax.nnx.patch(model) if norm == "jaxnorm" else model


def partition_spec(path, array):
    """For a parameter or one of its moments, by the name of its layer."""
    specs = [LAYER_SPECS[name] for key in path if (name := getattr(key, "key", None)) in LAYER_SPECS]
    if array.ndim == 3:  # Each expert's weight is split as a dense one is.
        return P(None, *specs[0])
    return specs[0] if specs else P("fsdp") if array.ndim else P()


def make_step(options, mesh, norm):
    """The training step, and the first state of the parameters and the optimizer."""
    graph, parameters = nnx.split(make_model(options, mesh, norm))
    peak_rate = 3e-3 * min(1, 128 / options.width)
    optimizer = optax.adamw(
        optax.warmup_cosine_decay_schedule(0, peak_rate, options.steps // 10, options.steps)
    )
    state = (parameters, optimizer.init(parameters))
    shardings = jax.tree.map_with_path(lambda *leaf: NamedSharding(mesh, partition_spec(*leaf)), state)
    state = jax.device_put(state, shardings)

    def loss(parameters, tokens, following):
        logits = nnx.merge(graph, parameters)(tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, following).mean()

    if norm in ("fuse", "folded"):
        loss = jaxnorm.fuse(loss, fp8=options.fp8)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def step(state, batch):
        parameters, moments = state
        value, gradients = jax.value_and_grad(loss)(parameters, *batch)
        updates, moments = optimizer.update(gradients, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    return step, state


def batches(options, text, mesh):
    """Tokens, and the token that follows each."""
    rng = np.random.default_rng(options.seed)
    while True:
        starts = rng.integers(text.size - options.length, size=(options.batch, 1))
        windows = text[starts + np.arange(options.length + 1)].astype(np.int32)
        yield jax.device_put((windows[:, :-1], windows[:, 1:]), NamedSharding(mesh, TOKENS))


def train(options, text, mesh):
    """The loss at each step."""
    step, state = make_step(options, mesh, options.norm)
    data = batches(options, text, mesh)
    print(jaxnorm.explain(step, state, next(data)))
    losses = []
    for _ in (progress := tqdm(range(options.steps), unit="step")):
        state, value = step(state, next(data))
        losses.append(float(value))
        progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)
    if jax.default_backend() == "gpu" and options.norm != "flax":
        ours, plain = seconds_a_step([(step, state), make_step(options, mesh, "flax")], next(data))
        print(
            f"A step takes {ours * 1e3:.2f} ms, and {plain * 1e3:.2f} ms in plain JAX: {plain / ours:.2f}x."
        )
    return losses


def seconds_a_step(runs, batch, rounds=5, calls=10):
    """The median for each `(step, state)`. They take turns, since a GPU slows as it warms."""
    states, seconds = [state for _, state in runs], [[] for _ in runs]
    for _ in range(rounds):
        for index, (step, _) in enumerate(runs):
            state, _ = jax.block_until_ready(step(states[index], batch))  # the first of these compiles
            start = time.perf_counter()
            for _ in range(calls):
                state, _ = step(state, batch)
            states[index] = jax.block_until_ready(state)
            seconds[index].append((time.perf_counter() - start) / calls)
    return [statistics.median(times) for times in seconds]


def main(arguments=None):
    options, text = parse(arguments)
    mesh = make_mesh(options.mesh)
    print(f"Training on {text.size:,} bytes with {mesh.size} x {jax.devices()[0].device_kind}.")
    curves = {}
    for backend in options.backend:
        with jaxnorm.use_backend(backend):
            curves[backend] = train(options, text, mesh)
        parts = np.array_split(curves[backend], min(8, options.steps))
        print("Loss, in nats a byte:", " -> ".join(f"{part.mean():.3f}" for part in parts))
    first, *others = curves
    for backend in others:
        gaps = np.abs(np.subtract(curves[backend], curves[first]))
        print(
            f"The losses of {first} and {backend} differ by {gaps.mean():.2g}, and at most {gaps.max():.2g}."
        )
    if options.losses:
        options.losses.write_text(json.dumps(curves))
    return curves


if __name__ == "__main__":
    main()
