"""The published distilgpt2 with adapters, as a task: learners train lora total_steps=40 --task examples.gpt2:task

Needs the `finetune` extra, and downloads distilbert/distilgpt2 (350 MB) from Hugging Face.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download

import learners
from examples.smollm import split_into_windows, tokenized

REPOSITORY = "distilbert/distilgpt2"
WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 768, 12, 6, 50257, 1024
STEPS, BATCH, CONTEXT = 40, 4, 64
UPPER_HALF = [f"total_steps={STEPS}", "vars.frozen=(embed|position|blocks/[012])/.*"]
"""Overrides for the recipe `finetune`."""


class Block(nnx.Module):
    def __init__(self, rngs):
        self.ln_1, self.ln_2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        # An adapter starts as zero, so with it frozen this is the published layer.
        self.qkv = nnx.LoRALinear(WIDTH, 3 * WIDTH, lora_rank=8, rngs=rngs)
        self.out = nnx.LoRALinear(WIDTH, WIDTH, lora_rank=8, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(self.ln_1(x)).reshape(*x.shape[:2], 3 * HEADS, -1), 3, axis=2)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.ln_2(x))))


class Gpt2(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.position = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(LAYERS))
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.ln_f(x))


def pretrained():
    layers = {"attn/c_attn": "qkv", "attn/c_proj": "out", "mlp/c_fc": "up", "mlp/c_proj": "down"}
    rename = {"transformer/wte/weight": "embed/embedding", "transformer/wpe/weight": "position/embedding"}
    rename |= {"transformer/ln_f/weight": "ln_f/scale", "transformer/ln_f/bias": "ln_f/bias"}
    for theirs, ours in {"ln_1": "ln_1", "ln_2": "ln_2", **layers}.items():
        rename[rf"transformer/h/(\d+)/{theirs}/weight"] = (
            rf"blocks/\1/{ours}/{'kernel' if theirs in layers else 'scale'}"
        )
        rename[rf"transformer/h/(\d+)/{theirs}/bias"] = rf"blocks/\1/{ours}/bias"
    file = hf_hub_download(REPOSITORY, "model.safetensors")
    masks = r"transformer/h/\d+/attn/bias"
    return learners.load_variables(
        file, Gpt2(nnx.Rngs(0)), rename=rename, allow_missing=".*/lora_.", allow_unused=masks
    )


def loss_fn(model, windows):
    return optax.softmax_cross_entropy_with_integer_labels(model(windows[:, :-1]), windows[:, 1:]).mean()


def read_windows():
    """Those to train on, and the held-out ones."""
    return split_into_windows(tokenized(hf_hub_download(REPOSITORY, "tokenizer.json")))


def task():
    (train, held_out), model = read_windows(), pretrained()
    order = np.random.default_rng(0).integers(len(train), size=(STEPS, BATCH))
    return learners.Task(
        init=lambda key: nnx.clone(model),
        loss=loss_fn,
        batch_size=BATCH,
        batch=lambda step, rows: train[order[step % STEPS, rows]],
        evaluate=lambda model, windows: {"loss": loss_fn(model, windows)},
        held_out=np.split(held_out, len(held_out) // BATCH),
    )
