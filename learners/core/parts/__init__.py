"""The features of a learner, one in each file. `base.py` says what a part is."""

import functools
from collections.abc import Sequence

from learners.core.parts import clip, constraints, decay, line_search, lookahead, master, optimizer, scales, spike
from learners.core.parts.base import Formula, Part
from learners.core.parts.kfac import Kfac
from learners.core.plan import LeafKey, Plan, label
from learners.core.state import AVERAGE, CLOCK, Slot

# In the order in which they act on an update. Ahead of the optimizer, `update.updates` are gradients; behind it, they
# are what is added to the parameters. Constraints and master weights must see the final update, and so stay last.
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
    """Returns the parts that the config enables for this learner, in the order in which they act."""
    options = plan.config.learners[learner]
    return tuple(part(plan, learner) for part in PARTS if part.is_enabled(plan.config, options))


def describe(slot: Slot) -> str:
    """Puts a slot into words for reports and errors, as in "head/kernel: adam mu of learner 'main'"."""
    if slot.is_variable:
        assert slot.leaf is not None
        return label(slot.leaf)
    text = " ".join(word for word in (_feature_name(slot), slot.name) if word)
    if slot.leaf:
        text = f"{label(slot.leaf)}: {text}"
    if slot.owner:
        owner_kind = "average" if slot.of_average else "learner"
        text += f" of {owner_kind} '{slot.owner}'"
    if slot.cohort and not slot.leaf:
        text += f", cohort {slot.cohort}"
    return text


def _feature_name(slot: Slot) -> str:
    """Returns the name of the algorithm, part or stage that keeps a slot, or "" if none does."""
    if slot.algorithm:
        return slot.algorithm
    titles = {part.name: part.title for part in PARTS}
    if titles.get(slot.kind):
        return titles[slot.kind]
    return slot.kind if slot.owner and slot.kind not in (CLOCK, AVERAGE) else ""


def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
    """Returns a formula for each leaf whose weights to evaluate are not the live ones. The last part decides."""
    formulas: dict[LeafKey, Formula] = {}
    for part in PARTS:
        part_slots = [slot for slot in slots if slot.kind == part.name]
        formulas |= part.evaluation_weights(part_slots)
    return formulas
