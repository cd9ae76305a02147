"""The loss's error on a published checkpoint, beside that of Optax on bfloat16 logits.

pip install torch transformers optax
python -m benchmarks.loss_accuracy openai-community/gpt2 LICENSE
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
import transformers

import jaxnorm
from benchmarks.loss import ours


def head_inputs(checkpoint, text, tokens):
    """The last hidden states and the head's weight, in bfloat16, and the next tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens + 1).input_ids
    with torch.no_grad():
        hidden = model.base_model(ids[:, :-1]).last_hidden_state[0].numpy()
    weight = model.get_output_embeddings().weight.detach().numpy()
    return hidden.astype(jnp.bfloat16), weight.astype(jnp.bfloat16), np.int32(ids[0, 1:].numpy())


def exact(x, weight, labels):
    """The mean loss and its two gradients, by PyTorch in float64."""
    x, weight = (torch.tensor(np.float64(array), requires_grad=True) for array in (x, weight))
    loss = torch.nn.functional.cross_entropy(x @ weight.T, torch.tensor(labels).long())
    return [tensor.detach().numpy() for tensor in (loss, *torch.autograd.grad(loss, (x, weight)))]


def with_optax(x, weight, labels):
    logits = jax.lax.reduce_precision(jnp.float32(x @ weight.T), 8, 7)  # or XLA may skip the rounding
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.loss_accuracy", description=__doc__.splitlines()[0]
    )
    parser.add_argument("checkpoint", help="a name on Hugging Face, or a folder")
    parser.add_argument("text", type=Path, help="a file of text to predict")
    parser.add_argument("--tokens", type=int, default=256)
    arguments = parser.parse_args()
    inputs = head_inputs(arguments.checkpoint, " ".join(arguments.text.read_text().split()), arguments.tokens)
    wanted = exact(*inputs)
    print(jaxnorm.explain(ours, *inputs))
    print(f"The mean loss is {wanted[0]:.4f}. Relative errors of it, of dx and of dweight:")
    losses = {"jaxnorm": ours, "recompute": functools.partial(ours, recompute=True), "optax": with_optax}
    for name, loss in losses.items():
        found = jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(*inputs))
        errors = (
            np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in zip(found, wanted, strict=True)
        )
        print(f"{name:10}", *(f"{error:.1e}" for error in errors))


if __name__ == "__main__":
    main()
