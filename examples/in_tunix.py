"""LoRA with qwix in Tunix's PeftTrainer, on a tiny Gemma that learns to count. Only `make_optimizer` is about learners.

python examples/in_tunix.py CHECKPOINTS
"""

import os
import sys

import jax
import numpy as np
import qwix
from flax import nnx
from tunix.models.gemma import model as gemma
from tunix.sft import peft_trainer, utils

import learners

STEPS = 20


def make_optimizer():
    config = learners.load_config("tunix_lora", [f"total_steps={STEPS}", "vars.lr=1e-2"])
    return learners.CompositeLearner(config).as_optax()


def make_model():
    config = gemma.ModelConfig(
        num_layers=2,
        num_embed=32,
        embed_dim=16,
        hidden_dim=32,
        num_heads=4,
        head_dim=8,
        num_kv_heads=2,
        final_logit_softcap=None,
        use_post_attn_norm=False,
        use_post_ffw_norm=False,
        attention_types=[gemma.AttentionType.GLOBAL] * 2,
    )
    model = gemma.Gemma(config, rngs=nnx.Rngs(0))
    adapters = qwix.LoraProvider(module_path=".*q_einsum|.*kv_einsum|.*gate_proj|.*up_proj", rank=4, alpha=4.0)
    model = qwix.apply_lora_to_model(model, adapters, rngs=nnx.Rngs(1), **model.get_model_input())
    state = nnx.state(model)
    nnx.update(model, jax.device_put(state, nnx.get_named_sharding(state, make_mesh())))
    return model


def make_mesh():
    shape = (-1, 2) if jax.device_count() % 2 == 0 else (-1, 1)
    return jax.sharding.Mesh(np.reshape(jax.devices(), shape), ("fsdp", "tp"))


def batches(count):
    starts = np.random.default_rng(0).integers(32, size=(count, 8, 1))
    return [peft_trainer.TrainingInput(tokens, np.ones_like(tokens)) for tokens in (starts + np.arange(8)) % 32]


def model_input(batch):
    is_token = batch.input_mask > 0
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(is_token),
        "attention_mask": utils.make_causal_attn_mask(is_token),
    }


def train(optimizer, checkpoints=None, steps=STEPS, accumulation=1):
    config = peft_trainer.TrainingConfig(
        max_steps=steps,
        eval_every_n_steps=steps,
        gradient_accumulation_steps=accumulation,
        checkpoint_root_directory=checkpoints and os.path.abspath(checkpoints),
    )
    with make_mesh():
        trainer = peft_trainer.PeftTrainer(make_model(), optimizer, config).with_gen_model_input_fn(model_input)
        trainer.train(batches(STEPS * accumulation))
    return trainer


if __name__ == "__main__":
    trainer = train(make_optimizer(), sys.argv[1])
    print(learners.metrics_of(trainer.optimizer))
