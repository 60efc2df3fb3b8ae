"""From a loss to the gradients of one update, through stages that each wrap the next."""

import functools

from learners.config.schema import Config, Learner
from learners.core.gradients import accumulation, loss_scale, microbatches, replicas, sam, value_fn
from learners.core.gradients.stage import Call, Compute, Stage
from learners.core.parts import parts_of
from learners.core.parts.base import Part
from learners.core.plan import Flat, Plan, PyTree

# Outermost first.
STAGES: tuple[type[Stage], ...] = (
    accumulation.Accumulation,
    value_fn.Lending,
    loss_scale.LossScaling,
    sam.Sam,
    replicas.Exchange,
    microbatches.Microbatches,
    replicas.Agreement,
)


def stages_of(config: Config) -> list[type[Stage]]:
    return [stage for stage in STAGES if stage.is_enabled(config)]


def staged(call: Call, innermost: Compute) -> Compute:
    """`innermost` is the backward pass, or stands in for it with the caller's own gradients."""
    compute = innermost
    for stage in reversed(stages_of(call.plan.config)):
        compute = stage(call, compute)
    return compute


class Keeper(Part):
    """Declares a stage's state for one learner, and takes no part in the update."""

    def __init__(self, plan: Plan, learner: str, stage: type[Stage]) -> None:
        super().__init__(plan, learner)
        self.name, self.roles, self._stage = stage.name, stage.roles, stage

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return True

    def init(self, weights: Flat) -> PyTree:
        return self._stage.init(self.plan.config, weights)


@functools.lru_cache(maxsize=256)
def keepers(plan: Plan, learner: str) -> tuple[Part, ...]:
    return tuple(Keeper(plan, learner, stage) for stage in stages_of(plan.config))


def state_owners(plan: Plan, learner: str) -> tuple[Part, ...]:
    """All that may keep state for a learner."""
    return *keepers(plan, learner), *parts_of(plan, learner)
