"""Whether an optimizer's moments can be stored in few bits."""

import jax

from learners.config import trial
from learners.config.calls import Chain, Stage


def why_not_narrowed(chain: Chain) -> str | None:
    """Only state that is known to be a moment is safe to store with few digits."""
    for stage in chain.stages:
        if any(each.traits.subtracts_moments for each in stage.walk()) or _is_centered(stage):
            return f"{stage.name} subtracts one moment from another, which takes all their digits. Leave the key out."
    roles = [(stage.name, trial.roles_of(stage)) for stage in chain.stages]
    unknown = next((name for name, own in roles if None in own), None)
    if unknown:
        return f"it is not known what the state of {unknown} holds. Say so with `register(..., roles=...)`."
    if not any(own & {"moment", "second_moment"} for _, own in roles):
        return f"{' + '.join(name for name, _ in roles)} keeps no moment for each weight. Leave the key out."
    return None


def _is_centered(stage: Stage) -> bool:
    """By its state, which also shows a centered RMSProp inside a registered optimizer."""

    def is_its_state(node: object) -> bool:
        return type(node).__name__.startswith("ScaleByRStdDev")  # optax exports only one of the two classes

    return any(map(is_its_state, jax.tree.leaves(trial.first_state(stage), is_leaf=is_its_state)))
