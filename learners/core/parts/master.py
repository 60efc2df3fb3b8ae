"""Master weights: float32 copies of half-precision leaves, in which small updates add up."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp

from learners.config.schema import Config, Learner
from learners.core.arrays import placing
from learners.core.arrays.numerics import upcast_dtype
from learners.core.parts.base import Part, Update, by_key, by_path
from learners.core.plan import Flat
from learners.core.state import SubState

Copies = dict[str, jax.Array]


def of(learners: Iterable[SubState]) -> Flat:
    """The master weights in these states. They may be offloaded."""
    return {key: copy for own in learners for key, copy in by_key(getattr(own, MasterWeights.name)).items()}


def merged(live: jax.Array, master: jax.Array) -> jax.Array:
    """The master weights, but the live ones in each element that was set from outside."""
    word = jnp.dtype(f"uint{8 * live.dtype.itemsize}")
    agrees = master.astype(live.dtype).view(word) == live.view(word)  # between two floats, XLA may drop the cast
    return jnp.where(agrees, master, live.astype(master.dtype))


def merge_master(leaves: Flat, masters: Flat) -> Flat:
    """The leaves, with the further digits of their master weights."""
    return {key: merged(x, placing.fetch(masters[key])) if key in masters else x for key, x in leaves.items()}


class MasterWeights(Part):
    name = "master"
    title = "master weights"
    roles = {"": "weights"}
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True
    fetches_own_state = True  # `apply` only writes it
    not_in_optax = "master_weights: adding a delta does not give the rounded master weight"

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return options.master_weights

    def init(self, weights: Flat) -> Copies:
        return {leaf.path: weights[leaf.key] for leaf in self.leaves if leaf.dtype != upcast_dtype(leaf.dtype)}

    def apply(self, state: Copies, update: Update) -> tuple[Copies, Update]:
        weights = update.new_weights
        return state | by_path({key: weights[key] for key in by_key(state)}), update
