"""The features of a learner, one in each file."""

import functools
from collections.abc import Sequence

from learners.core.parts import clip, constraints, decay, line_search, lookahead, master, optimizer, scales, spike
from learners.core.parts.base import Formula, Part
from learners.core.parts.kfac import Kfac
from learners.core.plan import LeafKey, Plan, label
from learners.core.state import AVERAGE, CLOCK, Slot

# In the order in which they act on an update.
PARTS: tuple[type[Part], ...] = (
    spike.Spike,
    spike.LossSpike,
    clip.Clip,
    Kfac,
    optimizer.Optimizer,
    line_search.Search,
    scales.Scales,
    decay.IndependentDecay,
    lookahead.Lookahead,
    constraints.Constraints,
    master.MasterWeights,
)


@functools.lru_cache(maxsize=256)
def parts_of(plan: Plan, learner: str) -> tuple[Part, ...]:
    options = plan.config.learners[learner]
    return tuple(part(plan, learner) for part in PARTS if part.is_enabled(plan.config, options))


def describe(slot: Slot) -> str:
    """A slot in words, for reports and errors."""
    if slot.is_variable:
        assert slot.leaf is not None
        return label(slot.leaf)
    titles = {part.name: part.title for part in PARTS}
    context = (
        slot.algorithm
        or titles.get(slot.kind)
        or (slot.kind if slot.owner and slot.kind not in (CLOCK, AVERAGE) else "")
    )
    what = " ".join(filter(None, (context, slot.name)))
    if slot.leaf:
        what = f"{label(slot.leaf)}: {what}"
    if slot.owner:
        what += f" of {'average' if slot.of_average else 'learner'} '{slot.owner}'"
    return f"{what}, cohort {slot.cohort}" if slot.cohort and not slot.leaf else what


def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
    """For each leaf that has weights to evaluate other than the live ones. The part that acts last decides."""
    formulas: dict[LeafKey, Formula] = {}
    for part in PARTS:
        formulas |= part.evaluation_weights([slot for slot in slots if slot.kind == part.name])
    return formulas
