"""Between the types in which a learner stores its arrays, and the float32 in which its parts compute."""

import functools

import jax
import jax.numpy as jnp
from jax.tree_util import GetAttrKey, KeyPath

from learners.core.numerics import is_narrow, widen
from learners.core.parts.base import Part
from learners.core.plan import Key, Leaf, Plan, PyTree
from learners.core.planning import blueprint
from learners.core.slots import Slot
from learners.core.storing import quantization, rounding
from learners.core.storing.quantization import Quantized, is_quantized


def widened_state(part: Part, stored: PyTree) -> PyTree:
    def one(path: KeyPath, node: jax.Array | Quantized) -> jax.Array:
        if isinstance(node, Quantized):
            _, leaf = _meaning(part, path)
            assert leaf is not None
            return quantization.decode(node, leaf.layer_axis)
        return widen(node) if is_narrow(node.dtype) else node

    return jax.tree.map_with_path(one, stored, is_leaf=is_quantized) if part.options.narrows_state else stored


def narrowed_state(part: Part, new: PyTree, stored: PyTree, step: jax.Array) -> PyTree:
    """Does what a cast to the stored types would not."""
    is_stochastic = part.options.rounding == "stochastic"

    def one(path: KeyPath, values: jax.Array, old: jax.Array | Quantized) -> jax.Array | Quantized:
        if not isinstance(old, Quantized) and not is_narrow(old.dtype):
            return values
        slot, leaf = _meaning(part, path)
        if leaf is None:
            return values
        name = f"{slot.kind} {slot.algorithm} {slot.name}"
        if isinstance(old, Quantized):
            bits = rounding.random_bits(leaf, name, values.shape, step) if is_stochastic else None
            return quantization.encode(values, old.codes.dtype, leaf.layer_axis, bits)
        if is_stochastic:
            return rounding.like(values, old, leaf, name, step)
        return _decaying(values) if old.dtype == jnp.float16 else values

    return jax.tree.map_with_path(one, new, stored)


def rounded(plan: Plan, key: Key, values: jax.Array, stored: jax.Array, name: str, step: jax.Array) -> jax.Array:
    """New values for a leaf, ready to be cast to its type. `name` tells the writers of one step apart."""
    leaf = plan.by_key[key]
    if leaf.learner and not plan.config.learners[leaf.learner].rounds_weights_stochastically:
        return values
    return rounding.like(values, stored, leaf, name, step)


def _decaying(moment: jax.Array) -> jax.Array:
    """Rounds float16's subnormals towards 0.

    Rounded to nearest, a moment would stop decaying at 2e-7, while the second moment that it is divided by goes on.
    """
    spacing = 2.0**-24
    return jnp.where(jnp.abs(moment) < 2.0**-14, jnp.trunc(widen(moment) / spacing) * spacing, moment)


def _meaning(part: Part, path: KeyPath) -> tuple[Slot, Leaf | None]:
    """By its path, since under offload a part gets only a share of its state at a time."""
    slot = _slots(part.plan, part.learner)[GetAttrKey(part.name), *path]
    return slot, part.plan.by_key[slot.leaf] if slot.leaf else None


@functools.lru_cache(maxsize=256)
def _slots(plan: Plan, learner: str) -> dict[KeyPath, Slot]:
    whole = blueprint.of(plan)
    numbered = quantization.without_scales(whole.assemble(range(len(whole.entries))).learners[learner])
    return {path: whole.entries[index].slot for path, index in jax.tree.leaves_with_path(numbered)}
