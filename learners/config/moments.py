"""Whether an optimizer's moments can be stored in few bits."""

import jax.numpy as jnp

from learners.config import trial
from learners.config.calls import Chain


def why_not_narrowed(chain: Chain) -> str | None:
    """Only state that is known to be a moment is safe to store with few digits."""
    for stage in chain.walk():
        if stage.traits.subtracts_moments or stage.argument("centered") is True:
            return f"{stage.name} subtracts one moment from another, which takes all their digits. Leave the key out."
    roles = [(stage.name, trial.roles_of(stage)) for stage in chain.stages]
    unknown = next((name for name, own in roles if None in own), None)
    if unknown:
        return f"it is not known what the state of {unknown} holds. Say so with `register(..., roles=...)`."
    if not any(own & {"moment", "second_moment"} for _, own in roles):
        return f"{' + '.join(name for name, _ in roles)} keeps no moment for each weight. Leave the key out."
    return None


def own_narrow_type(chain: Chain) -> str | None:
    """The argument, such as `mu_dtype`, with which an optimizer narrows its state by itself."""
    types = (pair for stage in chain.walk() for pair in stage.arguments if "dtype" in pair[0])
    return next((name for name, value in types if value in ("bfloat16", "float16", jnp.bfloat16, jnp.float16)), None)
