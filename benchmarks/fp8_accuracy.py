"""The error of each parameter group's gradient on a published checkpoint, in bfloat16 and in FP8.

pip install torch transformers
PYTHONPATH=examples python -m benchmarks.fp8_accuracy openai-community/gpt2 LICENSE
"""

import argparse
import collections
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pretrained
import transformers

import jaxnorm


def _add_norm(x, residual, weight, **options):
    """The stream stays in float32, and the GEMMs read the dtype of the weights."""
    y, stream = pretrained.plain_add_norm(jnp.float32(x), jnp.float32(residual), weight, **options)
    return y.astype(weight.dtype), stream


def gradient_errors(model, tokens):
    """By the name of a group of parameters, the relative errors against float32 in bfloat16 and in FP8."""
    forward, weights = pretrained.in_jax(model)
    narrow = jax.tree.map(jnp.bfloat16, weights)

    def loss(weights, tokens):
        logits = jnp.float32(forward(weights, tokens[:-1], _add_norm)[0])
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], -1).mean()

    with jax.default_matmul_precision("highest"):
        exact = jax.jit(jax.grad(loss))(jax.tree.map(jnp.float32, narrow), tokens)
    # "auto" would leave so small a model in 16 bits.
    found = [jax.jit(jax.grad(own))(narrow, tokens) for own in (loss, jaxnorm.fuse(loss, "cuda", fp8=True))]
    squares = collections.defaultdict(lambda: np.zeros(3))
    for name, wanted in exact.items():
        arrays = [*(jnp.float32(gradients[name]) - wanted for gradients in found), wanted]
        squares[re.sub(r"^.*\.\d+\.", "", name)] += [float(jnp.square(array).sum()) for array in arrays]
    return {name: np.sqrt(sums[:2] / sums[2]) for name, sums in squares.items()}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.fp8_accuracy", description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="a name on Hugging Face, or a folder")
    parser.add_argument("text", type=Path, help="a file of text to predict")
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.checkpoint, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.checkpoint)
    tokens = tokenizer.encode(" ".join(arguments.text.read_text().split()))[: arguments.tokens + 1]
    print(f"{'Relative error against float32':40} bfloat16   FP8")
    for name, (in_bfloat16, in_fp8) in gradient_errors(model, np.array(tokens)).items():
        print(f"{name:40} {in_bfloat16:8.3f} {in_fp8:5.3f}")


if __name__ == "__main__":
    main()
