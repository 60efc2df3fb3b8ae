"""Fine-tunes the published distilgpt2 twice, changing only the config: python -m scripts.finetune_gpt2 [TEXT_FILE]

Needs the `finetune` extra, and downloads distilbert/distilgpt2 (350 MB) from Hugging Face.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import learners

REPOSITORY = "distilbert/distilgpt2"
WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 768, 12, 6, 50257, 1024
STEPS, BATCH, CONTEXT = 40, 4, 64
CONFIGS = {
    "lora": [f"total_steps={STEPS}"],
    "finetune": [f"total_steps={STEPS}", "vars.frozen=(embed|position|blocks/[012])/.*"],
}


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
    weights, model = load_file(hf_hub_download(REPOSITORY, "model.safetensors")), Gpt2(nnx.Rngs(0))
    names = {"embed": "wte", "position": "wpe", "blocks": "h", "qkv": "attn.c_attn", "out": "attn.c_proj"}
    names |= {"up": "mlp.c_fc", "down": "mlp.c_proj"} | dict.fromkeys(("kernel", "scale", "embedding"), "weight")
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if not isinstance(variable, nnx.LoRAParam):
            variable.set_value(jnp.asarray(weights[".".join(["transformer", *(names.get(k, str(k)) for k in path)])]))
    return model


def loss_fn(model, windows):
    return optax.softmax_cross_entropy_with_integer_labels(model(windows[:, :-1]), windows[:, 1:]).mean()


def held_out_loss(model, windows, score=nnx.jit(loss_fn)):
    return np.mean([score(model, batch) for batch in np.array_split(windows, -(-len(windows) // BATCH))])


def snapshot(model):
    return {"/".join(map(str, path)): np.asarray(x[...]).tobytes() for path, x in nnx.to_flat_state(nnx.state(model))}


def checkpoint_sizes(model, optimizer):
    """What the first save and the second add to the directory."""
    sizes = [0]
    with (
        tempfile.TemporaryDirectory() as directory,
        learners.Checkpointer(directory, optimizer.learner, frozen="once") as checkpointer,
    ):
        for step in (1, 2):
            checkpointer.save(model, optimizer, step=step)
            checkpointer.wait()
            sizes.append(sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file()))
    return np.diff(sizes)


def fine_tune(recipe, train, held_out):
    model, learner = pretrained(), learners.CompositeLearner(learners.load_config(recipe, CONFIGS[recipe]))
    optimizer, before, facts = learners.Optimizer(model, learner), snapshot(model), learner.explain(model).to_dict()
    step = nnx.jit(lambda model, optimizer, batch: optimizer.train_step(model, loss_fn, batch))

    print(f"\n{recipe}: {facts['trainable_parameters']:,} of {facts['parameters']:,} parameters train")
    losses = [held_out_loss(model, held_out)]
    for index, rows in enumerate(np.random.default_rng(0).integers(len(train), size=(STEPS, BATCH)), start=1):
        step(model, optimizer, train[rows])
        if index % (STEPS // 2) == 0:
            losses.append(held_out_loss(model, held_out))
    print("  held-out loss:", " -> ".join(f"{loss:.3f}" for loss in losses))
    for name in learner.config.averages:
        print(f"  with the {name}: {held_out_loss(optimizer.eval_model(model, average=name), held_out):.3f}")

    frozen = [
        p for rule in facts["rules"] if rule["update"] == "none" for group in rule["groups"] for p in group["paths"]
    ]
    after = snapshot(model)
    same = sum(before[path] == after[path] for path in frozen)
    print(f"  frozen leaves that are bit-identical: {same} of {len(frozen)}")
    full = jax.eval_shape(optax.adamw(1e-4).init, nnx.state(model, nnx.Not(nnx.LoRAParam)))
    ours, theirs = (sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) for tree in (optimizer.state, full))
    print(f"  state: {ours / 1e6:.1f} MB, against {theirs / 1e6:.1f} MB for AdamW on the whole model")
    first, second = checkpoint_sizes(model, optimizer)
    size = sum(map(len, after.values()))
    print(f'  with frozen="once", the first checkpoint takes {first / 1e6:.1f} MB, and each later one', end=" ")
    print(f"{second / 1e6:.1f} MB, or {second / size:.1%} of the model's {size / 1e6:.0f} MB", flush=True)


def read_windows(file=None):
    """Those to train on, and the held-out ones."""
    manual = "\n\n".join(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    tokens = np.asarray(tokenizer.encode(Path(file).read_text(encoding="utf-8") if file else manual).ids, np.int32)
    windows = tokens[: len(tokens) // (CONTEXT + 1) * (CONTEXT + 1)].reshape(-1, CONTEXT + 1)
    if len(windows) < 10:
        sys.exit(f"The text has {len(tokens)} tokens, and needs at least {10 * (CONTEXT + 1)}.")
    train, rest = np.split(windows, [len(windows) * 9 // 10])
    return train, rest[:: max(len(rest) // 32, 1)][:32]


def main(file=None):
    windows = read_windows(file)
    for recipe in CONFIGS:
        fine_tune(recipe, *windows)


if __name__ == "__main__":
    main(*sys.argv[1:])
