"""A SwiGLU MLP in FP8, in three launches, beside the same MLP in bfloat16.

python examples/fp8_matmul.py                                       # random weights
pip install torch transformers
python examples/fp8_matmul.py HuggingFaceTB/SmolLM2-135M-Instruct   # a Llama checkpoint's loss
"""

import argparse
import functools
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from jaxnorm import epilogues

ACTIVATIONS = jaxnorm.Fp8()  # a scale for each 1 x 128
WEIGHTS = jaxnorm.Fp8(block_rows=128)  # a scale for each 128 x 128

# FP8 keeps 4 significant bits, so an element is typically off by 2.6%. The roundings of the input and of
# the weights reach the result through both gate and up, and then the hidden values and `down` are rounded.
# Those errors are independent, and add up to about 6.5%.
TOLERANCE = 0.08


def in_fp8(x, weight, gate_up, down, eps=1e-6):
    """`gate_up` is `(2 * hidden, width)` and `down` is `(width, hidden)`, both quantised as `WEIGHTS`."""

    def activate(acc):
        return epilogues.quantize(epilogues.swiglu(acc), ACTIVATIONS)

    normalised = jaxnorm.rms_norm(x, weight, eps=eps, quantize=ACTIVATIONS)
    hidden = jaxnorm.flex_gemm(normalised, gate_up, activate, transpose_b=True)
    return jaxnorm.flex_gemm(hidden, down, lambda acc: (acc + x).astype(x.dtype), transpose_b=True)


def in_bfloat16(x, weight, gate_up, down, eps=1e-6):
    gate, up = jnp.split(jaxnorm.rms_norm(x, weight, eps=eps) @ gate_up.T, 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ down.T


def compare_on_random_weights(tokens=256, width=512, hidden=1024):
    """Returns how far the FP8 MLP's update of `x` is from the bfloat16 one's, as a share of that."""
    draw = np.random.default_rng(0).standard_normal
    x, weight = jnp.asarray(draw((tokens, width)), jnp.bfloat16), jnp.ones(width)
    shapes = (2 * hidden, width), (width, hidden)
    matrices = [jnp.asarray(draw(shape) / shape[1] ** 0.5, jnp.bfloat16) for shape in shapes]
    quantized = [jaxnorm.quantize(matrix, WEIGHTS) for matrix in matrices]  # a model does this as it loads
    print(jaxnorm.explain(in_fp8, x, weight, *quantized))

    expected = jax.jit(in_bfloat16)(x, weight, *matrices).astype(jnp.float32)
    actual = jax.jit(in_fp8)(x, weight, *quantized)
    error = float(jnp.linalg.norm(actual - expected) / jnp.linalg.norm(expected - x))
    print(f"The FP8 MLP differs from the bfloat16 one by {error:.1%}.")
    if not error < TOLERANCE:
        raise SystemExit(f"That is more than the {TOLERANCE:.0%} that FP8's rounding explains.")
    return error


def _padded(array, axes):
    """Zeros fill those axes to a multiple of 128."""
    widths = [(0, -extent % 128 if axis in axes else 0) for axis, extent in enumerate(array.shape)]
    return jnp.pad(array, widths)


@functools.partial(jax.jit, static_argnames=("eps", "fp8"))
def _checkpoint_mlp(x, weight, gate, up, down, eps, fp8):
    """One layer's MLP on `x` of shape `(batch, tokens, width)`. The widths need not be multiples of 128."""
    x, gate, up, down = (array.astype(jnp.bfloat16) for array in (x, gate, up, down))
    if not fp8:
        return in_bfloat16(x, weight, jnp.concatenate([gate, up]), down, eps)
    gate, up, down = (_padded(matrix, (0, 1)) for matrix in (gate, up, down))
    matrices = [jaxnorm.quantize(matrix, WEIGHTS) for matrix in (jnp.concatenate([gate, up]), down)]
    share = x.shape[-1] / len(down)  # by which the padding shrinks the norm's mean square
    y = in_fp8(_padded(x, (2,)), _padded(weight, (0,)) * share**0.5, *matrices, eps * share)
    return y[..., : x.shape[-1]]


def checkpoint_loss(model, tokens, fp8):
    """The loss of a Transformers Llama, each of whose layers ends in our MLP instead of its own."""
    import torch

    streams, hooks = [], []

    def finish_layer(layer, *_):
        mlp = layer.mlp
        modules = layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj, mlp.down_proj
        arrays = [tensor.detach().numpy() for tensor in (streams.pop(), *(m.weight for m in modules))]
        return torch.from_numpy(
            np.array(_checkpoint_mlp(*arrays, model.config.rms_norm_eps, fp8), np.float32)
        )

    for layer in model.model.layers:
        norm = layer.post_attention_layernorm
        hooks.append(norm.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])))
        hooks.append(layer.register_forward_hook(finish_layer))
    with torch.no_grad():
        loss = float(model(torch.tensor(tokens), labels=torch.tensor(tokens)).loss)
    for hook in hooks:
        hook.remove()
    return loss


def compare_on_checkpoint(name, sequences=4, length=512):
    """The text is the language reference that comes with Python."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    if model.config.model_type != "llama" or model.config.mlp_bias or model.config.hidden_act != "silu":
        raise SystemExit("This example needs a Llama checkpoint whose MLPs are SwiGLU without biases.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = sorted(topics.values(), key=len)[-sequences:]
    tokens = tokenizer(texts, truncation=True, max_length=length).input_ids
    for label, fp8 in (("bfloat16", False), ("FP8", True)):
        print(f"With the MLPs in {label}, the loss is {checkpoint_loss(model, tokens, fp8):.4f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", nargs="?", help="a Llama checkpoint on the Hugging Face Hub, or a folder")
    if name := parser.parse_args().name:
        compare_on_checkpoint(name)
    else:
        compare_on_random_weights()


if __name__ == "__main__":
    main()
