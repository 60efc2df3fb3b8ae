"""Master weights: float32 copies of half-precision leaves, in which small updates add up."""

from collections.abc import Mapping
from typing import ClassVar

import jax

from learners.config.schema import Config, Learner
from learners.core.numerics import wide
from learners.core.parts.base import Part, Update, by_key, by_path
from learners.core.plan import Flat
from learners.optimizers.roles import Role

Copies = dict[str, jax.Array]


class MasterWeights(Part):
    name = "master"
    title = "master weights"
    roles: ClassVar[Mapping[str, Role]] = {"": "weights"}
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True
    fetches_own_state = True  # `apply` only writes it
    not_in_optax = "master_weights: adding a delta does not give the rounded master weight"

    @staticmethod
    def wanted(config: Config, options: Learner) -> bool:
        return options.master_weights

    def init(self, weights: Flat) -> Copies:
        return {leaf.path: weights[leaf.key] for leaf in self.leaves if leaf.dtype != wide(leaf.dtype)}

    def precise_weights(self, state: Copies) -> Flat:
        return by_key(state)

    def apply(self, state: Copies, update: Update) -> tuple[Copies, Update]:
        weights = update.new_weights
        return state | by_path({key: weights[key] for key in by_key(state)}), update
