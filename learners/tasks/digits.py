"""A Linen conv net with BatchNorm, on scikit-learn's copy of the UCI handwritten digits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import learners
from learners.errors import missing_extra

try:
    from sklearn.datasets import load_digits
except ImportError:
    raise missing_extra("The digits task", "digits") from None


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for index, (features, stride) in enumerate([(16, 1), (32, 2)]):
            x = nn.Conv(features, (3, 3), stride, use_bias=False, name=f"conv_{index}")(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9, name=f"norm_{index}")(x)
            x = nn.relu(x)
        x = x.reshape(len(x), -1)
        x = nn.Dense(64, name="hidden")(x)
        x = nn.relu(x)
        return nn.Dense(10, name="head")(x)


def score(logits: Any, labels: jax.Array) -> dict[str, jax.Array]:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {"loss": jnp.mean(losses), "accuracy": jnp.mean(logits.argmax(-1) == labels)}


def loss(variables: Any, batch: dict[str, jax.Array], rng: jax.Array) -> learners.Loss:
    logits, mutated = ConvNet().apply(variables, batch["image"], train=True, mutable=["batch_stats"])
    metrics = score(logits, batch["label"])
    value = metrics.pop("loss")
    return learners.Loss(value, state_updates=mutated, metrics=metrics)


def evaluate(variables: Any, batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
    logits = ConvNet().apply(variables, batch["image"], train=False)
    return score(logits, batch["label"])


def task(batch_size: int = 64) -> learners.Task:
    """Returns the task of classifying the 1,797 images, of which every fifth is held out."""
    digits = load_digits()
    dataset = {
        "image": digits.images[..., None].astype(np.float32) / 16,
        "label": digits.target.astype(np.int32),
    }
    indices = np.arange(len(digits.target))
    train_indices = indices[indices % 5 != 0]
    held_out = {name: values[::5] for name, values in dataset.items()}

    def batch(step: int, rows: slice) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(step)
        chosen = rng.choice(train_indices, batch_size)[rows]
        return {name: values[chosen] for name, values in dataset.items()}

    return learners.Task(
        init=lambda rng: ConvNet().init(rng, jnp.zeros((1, 8, 8, 1)), train=False),
        loss=loss,
        batch_size=batch_size,
        batch=batch,
        evaluate=evaluate,
        held_out=[held_out],
    )
