"""What an array of state is for. Its role decides its storage type, its sharding, and how it is carried along."""

from collections.abc import Iterator
from typing import Literal

import jax
import optax

Role = Literal["moment", "second_moment", "weights", "factor", "split_factor", "counter", "other"]
"""
- `moment`: a signed running average of gradients or updates. `state_dtype` may narrow it.
- `second_moment`: the same of their squares or sizes.
- `weights`: a copy of the weights. State updates reach it, and a new one starts from the weights.
- `factor`: a matrix of statistics. It is not laid out like its leaf, whatever its shape.
- `split_factor`: a factor that is split over every axis of the mesh.
- `counter`: a count of steps.
- `other`: anything else, such as a step size, a starting point, or a sum that never decays and so needs its digits.
"""

# optax uses these field names in the same sense throughout.
_FIELDS: dict[Role, str] = {
    "moment": "mu m m1 m2 trace ema exp_avg grad_sum g previous_gradient prev_updates",
    "second_moment": "nu nu_max n v v_row v_col e_g e_x exp_avg_sq",
    "weights": "z cache",
    "split_factor": "left_factor right_factor left_basis right_basis",
}
_ROLES = {field: role for role, fields in _FIELDS.items() for field in fields.split()}
_EXCEPTIONS: dict[tuple[str, str], Role] = {
    ("ScaleByAdanState", "v"): "moment",
    ("ScaleBySM3State", "mu"): "other",
    ("ScaleBySM3State", "nu"): "moment",
}


def of_optax_state(state: optax.OptState, outer: Role | None = None) -> Iterator[Role | None]:
    """The role of each of the state's leaves, were it kept for a parameter. None in a class that we do not know."""
    for node in jax.tree.leaves(state, is_leaf=_is_named_tuple):
        if not _is_named_tuple(node):
            yield outer
            continue
        kind = type(node)
        known = kind.__module__.startswith(("optax.", "learners.optimizers."))
        for field, value in zip(node._fields, node, strict=True):
            role = _EXCEPTIONS.get((kind.__name__, field), _ROLES.get(field, "other"))
            yield from of_optax_state(value, role if known else None)


def _is_named_tuple(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")
