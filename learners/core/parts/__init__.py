"""The features of a learner, one in each file."""

import functools
from collections.abc import Sequence

from learners.core.parts import clip, lookahead, master, optimizer, scales, spike
from learners.core.parts.base import Formula, Observer, Part
from learners.core.parts.kfac.part import Kfac
from learners.core.plan import Key, Plan
from learners.core.slots import Slot

# In the order in which they act on an update.
PARTS: tuple[type[Part], ...] = (
    spike.Spike,
    clip.Clip,
    Kfac,
    optimizer.Optimizer,
    scales.Scales,
    lookahead.Lookahead,
    master.MasterWeights,
)


@functools.lru_cache(maxsize=256)
def parts_of(plan: Plan, learner: str) -> tuple[Part, ...]:
    options = plan.config.learners[learner]
    return tuple(part(plan, learner) for part in PARTS if part.wanted(plan.config, options))


def observers(plan: Plan, learners: Sequence[str]) -> list[Observer]:
    return [part for name in learners for part in parts_of(plan, name) if isinstance(part, Observer)]


def title(kind: str) -> str:
    """How messages name the state of a part. Nothing for other kinds of slot."""
    return next((part.title or part.name for part in PARTS if part.name == kind), "")


def evaluation_weights(slots: Sequence[Slot]) -> dict[Key, Formula]:
    """For each leaf that has weights to evaluate other than the live ones. The part that acts last decides."""
    formulas: dict[Key, Formula] = {}
    for part in PARTS:
        formulas |= part.evaluation_weights([slot for slot in slots if slot.kind == part.name])
    return formulas
