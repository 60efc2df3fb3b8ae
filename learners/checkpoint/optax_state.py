"""Working with plain optax: handing out deltas, and taking over an existing state."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from learners.arrays import codec, placing
from learners.arrays.codec import Scaled, without_scales
from learners.errors import ConfigError, bullets, listing
from learners.parts.optimizer import Optimizer
from learners.plan import PARAMS, Key, Plan, PyTree
from learners.planning import blueprint
from learners.variables.binding import Binding
from learners.variables.containers import Value, Variables
from learners.variables.state import LearnerState, assemble, caught_up

# Injected hyperparameters and skip counters: the config takes their place.
_NOT_STATE = ("InjectHyperparamsState", "InjectStatefulHyperparamsState", "ApplyIfFiniteState")
_Name = tuple[str, str, Key | None, str]
"""A state class, one of its fields, the parameter, and any keys below that."""


def _arrays(plan: Plan, node: PyTree) -> Iterator[tuple[_Name, int, Value]]:
    """The arrays of an optax state in pytree order, each with the identity of the state tuple that holds it."""

    def is_state(node: object) -> bool:
        return hasattr(node, "_fields") and not isinstance(node, optax.MaskedNode)

    for holder in filter(is_state, jax.tree.leaves(node, is_leaf=is_state)):
        if isinstance(holder, optax.MultiStepsState):
            yield from _arrays(plan, holder.inner_opt_state)
            continue
        for field, value in zip(holder._fields, holder, strict=True):
            if any(map(is_state, jax.tree.leaves(value, is_leaf=is_state))):
                yield from _arrays(plan, value)
                continue
            view = Variables({PARAMS: value}, "optax state")
            for key, array in view.leaves.items():
                keys = view.keys[key]
                prefixes = [(PARAMS, "/".join(keys[:stop])) for stop in range(len(keys), 0, -1)]
                leaf = next((each for each in prefixes if each in plan.by_key or each in plan.variables), None)
                rest = "/".join(keys[len(keys) - prefixes.index(leaf) :] if leaf else keys)
                for each, part in _by_leaf(plan, leaf, array).items():
                    yield (type(holder).__name__, field, each, rest), id(holder), part


def _by_leaf(plan: Plan, key: Key | None, array: Value) -> Mapping[Any, Value]:
    """Cuts state that optax keeps for a whole stack into that of its spans."""
    if key is None or key in plan.by_key:
        return {key: array}
    keys = [leaf.key for leaf in plan.within[key]]
    has_layers = np.shape(array) == plan.variables[key].shape
    return codec.take(plan, {key: array}, keys) if has_layers else dict.fromkeys(keys, array)


def adopt(binding: Binding, opt_state: optax.OptState, step: int | None) -> LearnerState:
    plan, entries = binding.plan, blueprint.of(binding.plan).entries
    theirs: dict[_Name, list[tuple[int, Value]]] = defaultdict(list)
    for name, holder, array in _arrays(plan, opt_state):
        theirs[name].append((holder, array))
    accumulated = _accumulated_steps(opt_state)
    if step is None:
        counts = {int(x) for name, found in theirs.items() if name[1:3] == ("count", None) for _, x in found}
        counts = counts or accumulated
        if len(counts) != 1:
            raise ConfigError(f"The optax state does not tell the step (it counts {sorted(counts)}). Pass `step=`.")
        (step,) = counts

    # With each array replaced by its index, our own state can be walked in the same way as theirs.
    numbered = without_scales(blueprint.of(plan).assemble(range(len(entries))))
    ours = [item for sub in numbered.learners.values() for item in _arrays(plan, getattr(sub, Optimizer.name))]
    values, problems = _pair(ours, theirs)
    problems += [
        f"{_describe(name)} has no place in this config"
        for name, left in theirs.items()
        if left and name[0] not in _NOT_STATE and (plan.by_key[name[2]].learner if name[2] else name[3])
    ]
    abstract = binding.abstract_entries()
    problems += [
        f"{_describe(name)} has shape {np.shape(values[index])}, not {abstract[index].shape}"
        for name, _, index in ours
        if index in values and np.shape(values[index]) != abstract[index].shape
    ]
    if problems:
        raise ConfigError(f"The optax state is not that of this config's optimizers:{bullets(problems)}")

    for index, entry in enumerate(entries):
        if entry.slot.name in ("step", "applied", "clock", "updates") and not entry.slot.algorithm:
            values[index] = step
    for index, value in list(values.items()):
        entry, like = entries[index], abstract[index]
        # A copy, so that donating our state leaves theirs alive.
        values[index] = jax.device_put(jnp.array(value, jnp.float32 if entry.has_scale else like.dtype), like.sharding)
        if entry.has_scale and entry.slot.leaf:
            axis, shardings = plan.by_key[entry.slot.leaf].layer_axis, (like.sharding, abstract[index + 1].sharding)
            values[index], values[index + 1] = placing.call_into(
                Scaled._make(shardings), codec.recode, (axis, entry.dtype, 0), values[index]
            )
    wanted = tuple(index for index in range(len(abstract)) if index not in values)
    starting = binding.with_copying_averages() if step > 0 else binding
    values |= zip(wanted, starting.first_values(wanted), strict=True)
    return caught_up(assemble(plan, (values[index] for index in range(len(abstract)))), binding.variables.leaves)


def _accumulated_steps(opt_state: optax.OptState) -> set[int]:
    """The updates that each `MultiSteps` has made. None of them may be in the middle of one."""

    def is_wrapper(node: object) -> bool:
        return isinstance(node, optax.MultiStepsState)

    wrappers = list(filter(is_wrapper, jax.tree.leaves(opt_state, is_leaf=is_wrapper)))
    for wrapper in wrappers:
        if int(wrapper.mini_step):
            raise ConfigError(
                f"`MultiSteps` holds the gradients of {int(wrapper.mini_step)} calls, which would be lost. Adopt its "
                "state right after an update; or pass its `inner_opt_state` to drop them."
            )
    return {int(wrapper.gradient_step) for wrapper in wrappers}


def _pair(
    ours: list[tuple[_Name, int, int]], theirs: dict[_Name, list[tuple[int, Value]]]
) -> tuple[dict[int, Value], list[str]]:
    """Their array for each of our indices. Arrays that belong to a parameter are taken out of `theirs`."""
    values, problems = {}, []
    donors: dict[int, set[int]] = defaultdict(set)
    for name, holder, index in sorted(ours, key=lambda item: item[0][2] is None):
        if name[2] is not None:
            found = [theirs[name].pop(0)] if theirs[name] else []
            donors[holder].update(donor for donor, _ in found)
        else:  # a count belongs to the tuples that gave the moments beside it
            found = [(donor, x) for donor, x in theirs[name] if donor in donors[holder] or not donors[holder]]
        if not found:
            problems.append(f"{_describe(name)} is missing")
        elif any(not np.array_equal(x, found[0][1]) for _, x in found[1:]):
            problems.append(f"{_describe(name)} differs ({listing(x for _, x in found)}) among one learner's leaves")
        else:
            values[index] = found[0][1]
    return values, problems


def _describe(name: _Name) -> str:
    kind, field, leaf, rest = name
    path = leaf[1] if leaf else rest
    return f"{kind}.{field} of {path}" if path else f"{kind}.{field}"
