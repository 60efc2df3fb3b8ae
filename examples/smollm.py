"""A scanned Llama, such as SmolLM2, as a task on a Grain stream. docs/fine-tuning.md has the commands.

python -m examples.smollm WORKDIR FOLDER compares the logits of the run's EMA with those that `transformers` computes
from the export in FOLDER. That needs `torch` and `transformers`.
"""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import learners
from learners.tasks.text import CONTEXT, python_manual


def rotated(x, theta):
    """Rotary positions, which pair each feature with the one half a head further on."""
    half = x.shape[-1] // 2
    angles = np.outer(np.arange(x.shape[1]), theta ** -(np.arange(half) / half))[None, :, None]
    low, high = x[..., :half], x[..., half:]
    return jnp.concatenate(
        [low * np.cos(angles) - high * np.sin(angles), high * np.cos(angles) + low * np.sin(angles)], -1
    )


class Layer(nnx.Module):
    """The names are those of the published weights."""

    def __init__(self, config, dtype, rngs):
        width, hidden = config.hidden_size, config.intermediate_size
        self.head_size, self.theta = width // config.num_attention_heads, float(config.rope_theta)
        keys = config.num_key_value_heads * self.head_size
        types = {"dtype": jnp.float32, "param_dtype": dtype, "rngs": rngs}
        linear = functools.partial(nnx.Linear, use_bias=False, **types)
        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **types)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, **types)
        self.self_attn = nnx.Dict(
            q_proj=linear(width, width),
            k_proj=linear(width, keys),
            v_proj=linear(width, keys),
            o_proj=linear(width, width),
        )
        self.mlp = nnx.Dict(
            gate_proj=linear(width, hidden), up_proj=linear(width, hidden), down_proj=linear(hidden, width)
        )

    def __call__(self, x):
        h = self.input_layernorm(x)
        q, k, v = (self.self_attn[f"{name}_proj"](h).reshape(*x.shape[:2], -1, self.head_size) for name in "qkv")
        mixed = jax.nn.dot_product_attention(rotated(q, self.theta), rotated(k, self.theta), v, is_causal=True)
        x += self.self_attn["o_proj"](mixed.reshape(x.shape))
        h = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](nnx.silu(self.mlp["gate_proj"](h)) * self.mlp["up_proj"](h))


class Llama(nnx.Module):
    """It stores its weights in `dtype`, and computes in float32. The head is tied to the embedding."""

    def __init__(self, folder, dtype, key):
        config = SimpleNamespace(**json.loads((Path(folder) / "config.json").read_text()))
        types = {"dtype": jnp.float32, "param_dtype": dtype, "rngs": nnx.Rngs(key)}
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, **types)
        keys = jax.random.split(key, config.num_hidden_layers)
        self.layers = nnx.vmap(lambda key: Layer(config, dtype, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, **types)

    def __call__(self, tokens):
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(self.embed_tokens(tokens), self.layers)
        return self.embed_tokens.attend(self.norm(x))


def loss(model, windows):
    return optax.softmax_cross_entropy_with_integer_labels(model(windows[:, :-1]), windows[:, 1:]).mean()


def read_windows(folder):
    """Python's reference manual: windows to train on, and held-out ones. A model with no tokenizer reads bytes."""
    tokenizer = Path(folder) / "tokenizer.json"
    return split_into_windows(tokenized(tokenizer) if tokenizer.exists() else list(python_manual().encode()))


def tokenized(file):
    from tokenizers import Tokenizer  # of the `finetune` extra

    tokenizer = Tokenizer.from_file(str(file))
    # From release 1 on, a tokenizer is compiled first. `transformers` may ask for an older one.
    return (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode(python_manual()).ids


def split_into_windows(tokens):
    windows = np.int32(tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)]).reshape(-1, CONTEXT + 1)
    train, rest = np.split(windows, [len(windows) * 9 // 10])
    return train, rest[:: len(rest) // 32][:32]


def task(data, batch_size=4):
    """`data` is the folder with the model's config.json and tokenizer.json."""
    (train, held_out), hosts = read_windows(data), jax.process_count()
    records = grain.MapDataset.source(train).shuffle(seed=0).repeat()[jax.process_index() :: hosts]
    return learners.Task(
        init=functools.partial(Llama, data, jnp.bfloat16),
        loss=loss,
        batch_size=batch_size,
        stream=iter(records.to_iter_dataset().batch(batch_size // hosts, drop_remainder=True)),
        evaluate=lambda model, windows: {"loss": loss(model, windows)},
        held_out=np.split(held_out, 8),
    )


def our_logits(workdir, folder, tokens):
    like = nnx.eval_shape(lambda: Llama(folder, jnp.float32, jax.random.key(0)))
    return np.asarray(learners.load_variables(workdir, like, average="ema", stacks=[{"match": "layers"}])(tokens))


def main(workdir, folder):
    import torch
    import transformers

    tokens = read_windows(folder)[1][:2]
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    with torch.no_grad():
        theirs = model(torch.tensor(tokens).long()).logits.numpy()
    difference = np.abs(our_logits(workdir, folder, tokens) - theirs).max()
    print(f"{report}\nThe logits reach {np.abs(theirs).max():.1f}, and differ by at most {difference:.1e}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
