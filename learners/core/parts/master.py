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


class MasterWeights(Part):
    """Stores the new parameters before they are rounded. The next step starts from them, through `merge_master`."""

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

    def init(self, params: Flat) -> Copies:
        return {leaf.path: params[leaf.key] for leaf in self.leaves if leaf.dtype != upcast_dtype(leaf.dtype)}

    def apply(self, state: Copies, update: Update) -> tuple[Copies, Update]:
        new_params = update.new_params
        masters = {key: new_params[key] for key in by_key(state)}
        return state | by_path(masters), update


def of(sub_states: Iterable[SubState]) -> Flat:
    """Returns the master weights that these learners' states hold. They may be offloaded."""
    masters: Flat = {}
    for sub_state in sub_states:
        masters |= by_key(getattr(sub_state, MasterWeights.name))
    return masters


def merged(live: jax.Array, master: jax.Array) -> jax.Array:
    """Returns the master weights, but takes each element that was set from outside from the live ones.

    Such an element is one whose master weight no longer rounds to it.
    """
    # The bits are compared, since XLA may drop the cast from a comparison of two floats.
    bits = jnp.dtype(f"uint{8 * live.dtype.itemsize}")
    rounds_to_live = master.astype(live.dtype).view(bits) == live.view(bits)
    return jnp.where(rounds_to_live, master, live.astype(master.dtype))


def merge_master(leaves: Flat, masters: Flat) -> Flat:
    """Returns the leaves, at the full precision of their master weights where they have any."""
    precise = dict(leaves)
    for key, live in leaves.items():
        if key in masters:
            precise[key] = merged(live, placing.fetch(masters[key]))
    return precise
