"""distilgpt2 into a scanned model with separate query, key and value, and back: python -m examples.gpt2_scanned

Needs the `finetune` extra, and downloads distilbert/distilgpt2 (350 MB) from Hugging Face. The logits are compared with
those of a NumPy program that reads the file's own tensors.
"""

import tempfile

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

import learners

LAYER, BLOCK = r"transformer/h/(\d+)", r"blocks/(\d+)"
IN = {
    "transformer/wte/weight": "wte/embedding",  # the model's first path for it is head/embedding
    "transformer/(wpe)/weight": r"\1/embedding",
    rf"{LAYER}/attn/bias": None,  # the causal mask
    rf"{LAYER}/attn/c_attn/weight": [rf"blocks/\1/{name}/kernel" for name in ("query", "key", "value")],
    rf"{LAYER}/attn/c_attn/bias": [rf"blocks/\1/{name}/bias" for name in ("query", "key", "value")],
    rf"{LAYER}/(ln_.)/weight": r"blocks/\1/\2/scale",
    rf"{LAYER}/(.*)/weight": r"blocks/\1/\2/kernel",
    rf"{LAYER}/(.*)": r"blocks/\1/\2",
    "transformer/ln_f/weight": "ln_f/scale",
    "transformer/ln_f/bias": "ln_f/bias",
}
OUT = {
    "(wte|wpe)/embedding": r"transformer/\1/weight",
    tuple(rf"{BLOCK}/{name}/kernel" for name in ("query", "key", "value")): r"transformer/h/\1/attn/c_attn/weight",
    tuple(rf"{BLOCK}/{name}/bias" for name in ("query", "key", "value")): r"transformer/h/\1/attn/c_attn/bias",
    rf"{BLOCK}/(.*)/(?:kernel|scale)": r"transformer/h/\1/\2/weight",
    rf"{BLOCK}/(.*)": r"transformer/h/\1/\2",
    "ln_f/scale": "transformer/ln_f/weight",
    "ln_f/bias": "transformer/ln_f/bias",
}


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.query, self.key, self.value = (nnx.Linear(width, width, rngs=rngs) for _ in range(3))
        self.attn = nnx.Dict(c_proj=nnx.Linear(width, width, rngs=rngs))
        up, down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
        self.mlp = nnx.Dict(c_fc=up, c_proj=down)

    def __call__(self, x):
        q, k, v = (f(self.ln_1(x)).reshape(len(x), self.heads, -1) for f in (self.query, self.key, self.value))
        x += self.attn["c_proj"](jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x))))


class Gpt2(nnx.Module):
    def __init__(self, rngs, width=768, heads=12, layers=6, vocabulary=50257, positions=1024):
        self.wte, self.wpe = nnx.Embed(vocabulary, width, rngs=rngs), nnx.Embed(positions, width, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(width, heads, nnx.Rngs(key)))(jax.random.split(rngs(), layers))
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.head = nnx.Embed(vocabulary, width, rngs=rngs)
        self.head.embedding = self.wte.embedding

    def __call__(self, tokens):
        x = self.wte(tokens) + self.wpe(jnp.arange(len(tokens)))
        x = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        return self.head.attend(self.ln_f(x))


def in_numpy(tensors, tokens, heads, layers):
    def of(name):
        return np.float64(tensors[f"transformer.{name}"])

    def linear(x, name):
        return x @ of(f"{name}.weight") + of(f"{name}.bias")

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * of(f"{name}.weight") + of(f"{name}.bias")

    x = of("wte.weight")[tokens] + of("wpe.weight")[: len(tokens)]
    for layer in (f"h.{n}" for n in range(layers)):
        q, k, v = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(len(x), 3, heads, -1).swapaxes(0, 1)
        scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1])))
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(x.shape), f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        x = x + linear(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ of("wte.weight").T


def there_and_back(file, tokens, heads=12, layers=6, **sizes):
    """Returns our logits, NumPy's, and the number of tensors that came back. Raises if one differs in a bit."""
    model = learners.load_variables(file, lambda: Gpt2(nnx.Rngs(0), heads=heads, layers=layers, **sizes), rename=IN)
    original = {name: x for name, x in load_file(file).items() if not name.endswith(".attn.bias")}
    with tempfile.TemporaryDirectory() as folder:
        learners.export_variables(f"{folder}/model.safetensors", model, rename=OUT, stacks=[{"match": "blocks"}])
        exported = load_file(f"{folder}/model.safetensors")
    assert exported.keys() == original.keys()
    for name, x in original.items():
        assert (x.dtype, x.shape, x.tobytes()) == (exported[name].dtype, exported[name].shape, exported[name].tobytes())
    return np.asarray(model(tokens)), in_numpy(original, tokens, heads, layers), len(exported)


if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    tokens = np.random.default_rng(0).integers(50257, size=64)
    ours, expected, count = there_and_back(hf_hub_download("distilbert/distilgpt2", "model.safetensors"), tokens)
    print(f"The logits reach {abs(expected).max():.0f}, and differ by at most {abs(ours - expected).max():.0e}.")
    print(f"All {count} weights came back bit for bit.")
