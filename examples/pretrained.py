"""Runs a published checkpoint in JAX with jaxnorm, and compares logits and greedy text with Transformers'.

It does so with calls to jaxnorm's norms. Then it writes them in plain `jax.numpy`, wraps the model in
`jaxnorm.fuse`, and compares the logits and the loss.

pip install torch transformers flax
python examples/pretrained.py HuggingFaceTB/SmolLM2-135M-Instruct     # RMSNorm
python examples/pretrained.py openai-community/gpt2                   # LayerNorm
"""

import argparse
import collections
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from llama import rotate

import jaxnorm

PROMPT = "The first thing to know about the ocean is that"
TOLERANCE = 1e-4  # of the largest logit: float32 rounding, grown through the layers


def attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(len(q), -1)


def plain_add_norm(x, residual, weight, bias=None, *, eps, **_):
    """In float32: LayerNorm if there is a bias, and otherwise RMSNorm."""
    stream = x + residual
    centred = stream if bias is None else stream - stream.mean(-1, keepdims=True)
    y = centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + eps) * weight
    return y if bias is None else y + bias, stream


def llama(config, weights, tokens, add_norm=jaxnorm.fused_add_rms_norm):
    """The logits, and the arguments of each norm."""
    calls = []

    def norm(name, x, stream):
        calls.append({"x": x, "residual": stream, "weight": weights[f"{name}.weight"]})
        return add_norm(**calls[-1], eps=config.rms_norm_eps, round_before_weight=True)

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T

    x = weights["model.embed_tokens.weight"][tokens]
    stream = jnp.zeros_like(x)
    embed_positions = functools.partial(rotate, base=float(config.rope_parameters["rope_theta"]))
    for layer in (f"model.layers.{i}" for i in range(config.num_hidden_layers)):
        h, stream = norm(f"{layer}.input_layernorm", x, stream)
        q, k, v = (
            linear(f"{layer}.self_attn.{n}_proj", h).reshape(len(h), -1, config.head_dim) for n in "qkv"
        )
        x = linear(f"{layer}.self_attn.o_proj", attend(embed_positions(q), embed_positions(k), v))
        h, stream = norm(f"{layer}.post_attention_layernorm", x, stream)
        gate, up = (linear(f"{layer}.mlp.{n}_proj", h) for n in ("gate", "up"))
        x = linear(f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
    return linear("lm_head", norm("model.norm", x, stream)[0]), calls


def gpt2(config, weights, tokens, add_norm=jaxnorm.fused_add_layer_norm):
    calls = []

    def norm(name, x, stream):
        calls.append({"x": x, "residual": stream} | {n: weights[f"{name}.{n}"] for n in ("weight", "bias")})
        return add_norm(**calls[-1], eps=config.layer_norm_epsilon)

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, stream = weights["transformer.wte.weight"][tokens], weights["transformer.wpe.weight"][: len(tokens)]
    for layer in (f"transformer.h.{i}" for i in range(config.n_layer)):
        h, stream = norm(f"{layer}.ln_1", x, stream)
        qkv = linear(f"{layer}.attn.c_attn", h).reshape(len(h), 3, config.n_head, -1)
        x = linear(f"{layer}.attn.c_proj", attend(*jnp.unstack(qkv, axis=1)))
        h, stream = norm(f"{layer}.ln_2", x, stream)
        x = linear(f"{layer}.mlp.c_proj", jax.nn.gelu(linear(f"{layer}.mlp.c_fc", h)))
    return norm("transformer.ln_f", x, stream)[0] @ weights["lm_head.weight"].T, calls


MODELS = {"llama": llama, "gpt2": gpt2}


def in_jax(model):
    """The function of weights and tokens that stands for a model of Transformers, and its weights."""
    if model.config.model_type not in MODELS:
        raise SystemExit(f"This example has {' and '.join(MODELS)} models, not {model.config.model_type}.")
    weights = {name: jnp.asarray(tensor.numpy()) for name, tensor in model.state_dict().items()}
    return functools.partial(MODELS[model.config.model_type], model.config), weights


def relative_error(actual, expected):
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def compare(model, prompt, count):
    """Greedy tokens from JAX and from Transformers, the logits' relative error, and the norms' inputs."""
    forward, weights = in_jax(model)
    forward = jax.jit(forward)

    # Attention is causal, so the tokens still to come can be padding, and one compilation serves.
    ours, theirs = ([*prompt, *[0] * count] for _ in range(2))
    with jax.default_matmul_precision("highest"), torch.no_grad():
        for position in range(len(prompt), len(ours)):
            logits, calls = forward(weights, np.array(ours))
            expected = model(torch.tensor([theirs])).logits[0].numpy()
            ours[position], theirs[position] = (int(a[position - 1].argmax()) for a in (logits, expected))
    return ours, theirs, relative_error(logits, expected), calls


def compare_fused(model, tokens):
    """The relative errors of the logits and of the loss through `fuse`, and the loss's explanation."""
    forward, weights = in_jax(model)

    def logits(weights, tokens):
        return forward(weights, tokens, plain_add_norm)[0]

    def loss(weights, tokens):
        log_probabilities = jax.nn.log_softmax(logits(weights, tokens[:-1]))
        return -jnp.take_along_axis(log_probabilities, tokens[1:, None], axis=-1).mean()

    with jax.default_matmul_precision("highest"), torch.no_grad():
        ours = [jax.jit(jaxnorm.fuse(function))(weights, np.array(tokens)) for function in (logits, loss)]
        calls = jaxnorm.explain(jaxnorm.fuse(loss), weights, np.array(tokens))
        theirs = model(torch.tensor([tokens]), labels=torch.tensor([tokens]))
    return (
        relative_error(ours[0], theirs.logits[0].numpy()),
        relative_error(ours[1], theirs.loss.numpy()),
        calls,
    )


def save_activations(path, calls, norms=8):
    """The arguments of norms from the first to the last, as float16 arrays of `(norm, token, feature)`."""
    chosen = [calls[i] for i in np.linspace(0, len(calls) - 1, norms, dtype=int)]
    stacked = {name: np.stack([np.atleast_2d(call[name]) for call in chosen]) for name in chosen[0]}
    np.savez_compressed(path, **{name: array.astype(np.float16) for name, array in stacked.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", help="a checkpoint on the Hugging Face Hub, or a folder")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    parser.add_argument("--activations", type=Path, metavar="NPZ", help="save some norms' inputs here")
    options = parser.parse_args()
    if not options.prompt or options.tokens < 1:
        parser.error("--prompt must not be empty, and --tokens must be positive")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.name, dtype=torch.float32).eval()
    ours, theirs, error, calls = compare(model, tokenizer.encode(options.prompt), options.tokens)
    print(f"jaxnorm:      {tokenizer.decode(ours)!r}\nTransformers: {tokenizer.decode(theirs)!r}")
    print(f"The logits differ by at most {error:.1e} of the largest.")
    *fused_errors, explanation = compare_fused(model, theirs)
    print("Through fuse, the logits differ by {:.1e} and the loss by {:.1e}.".format(*fused_errors))
    for (operation, backend, reason), count in collections.Counter(
        (call.operation, call.backend, call.reason) for call in explanation
    ).items():
        print(f"  {count} x {operation}: {backend} ({reason})")
    if options.activations:
        save_activations(options.activations, calls)
    if ours != theirs or not all(each < TOLERANCE for each in (error, *fused_errors)):
        raise SystemExit("The two do not agree.")


if __name__ == "__main__":
    main()
