"""From a loss to the gradients of one update, through stages that each wrap the next. Start at `stage.py`."""

import functools

from learners.config.schema import Config, Learner
from learners.core.gradients import accumulation, loss_scale, microbatches, replicas, sam, value_fn
from learners.core.gradients.stage import GradientFn, Stage
from learners.core.parts import parts_of
from learners.core.parts.base import Part
from learners.core.plan import Flat, Plan, PyTree
from learners.core.step import Step

# Outermost first.
STAGES: tuple[type[Stage], ...] = (
    accumulation.Accumulation,
    value_fn.ValueFunctions,
    loss_scale.LossScaling,
    sam.Sam,
    replicas.Exchange,
    microbatches.Microbatches,
    replicas.Agreement,
)


def stages_of(config: Config) -> list[type[Stage]]:
    """Returns the stages that the config enables, outermost first."""
    return [stage for stage in STAGES if stage.is_enabled(config)]


def wrap_in_stages(step: Step, innermost: GradientFn) -> GradientFn:
    """Wraps the enabled stages around the backward pass, or around what stands in for it."""
    gradient_fn = innermost
    for stage in reversed(stages_of(step.plan.config)):
        gradient_fn = stage(step, gradient_fn)
    return gradient_fn


class StageStorage(Part):
    """Presents a stage's state for one learner as that of a part, so that it is sharded, saved and migrated alike.

    It takes no part in the update.
    """

    def __init__(self, plan: Plan, learner: str, stage: type[Stage]) -> None:
        super().__init__(plan, learner)
        self.name = stage.name
        self.roles = stage.roles
        self._stage = stage

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return True

    def init(self, params: Flat) -> PyTree:
        return self._stage.init(self.plan.config, params)


@functools.lru_cache(maxsize=256)
def stage_storages(plan: Plan, learner: str) -> tuple[Part, ...]:
    return tuple(StageStorage(plan, learner, stage) for stage in stages_of(plan.config))


def state_owners(plan: Plan, learner: str) -> tuple[Part, ...]:
    """Returns all that may keep state for a learner: its stages, and then its parts."""
    return *stage_storages(plan, learner), *parts_of(plan, learner)
