"""Until the first update, whatever starts from the weights follows them. So weights may be loaded after `init`."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax

from learners.core.numerics import Condition, all_of, when
from learners.core.parts import averages
from learners.core.placing import arrays, offload, runs
from learners.core.plan import Flat, Plan, PyTree
from learners.core.planning import blueprint, origins
from learners.core.state import AverageState, State, SubState

T = TypeVar("T")


def following(plan: Plan, leaves: Flat, state: State, running: Mapping[str, Condition] | None = None) -> State:
    """The state with these leaves in its copies: the averages', and those of all learners or of the `running` ones."""
    learners = dict.fromkeys(plan.owned, True) if running is None else running
    from_weights = blueprint.of(plan).assemble(origins.depends_on_weights(plan))

    def weights() -> Flat:
        return runs.take(plan, leaves, blueprint.moving_shapes(plan))

    def of_learner(name: str) -> SubState:
        own = state.learners[name]
        first = functools.partial(blueprint.first_sub_state, plan, name)
        is_new = all_of(learners[name], own.updates == 0)
        return _afresh_if(is_new, lambda: first(weights()), own, from_weights.learners[name])

    def first_averages() -> dict[str, AverageState]:
        return {name: averages.init(plan, name, weights()) for name in state.averages}

    return state._replace(
        learners=state.learners | {name: of_learner(name) for name in learners},
        averages=_afresh_if(state.applied == 0, first_averages, state.averages, from_weights.averages),
    )


def _afresh_if(condition: Condition, first: Callable[[], T], old: T, wanted: PyTree) -> T:
    """Takes the wanted arrays from `first()`. In a branch of its own, which costs later steps nothing."""
    values, structure = jax.tree.flatten(old)
    indices = [index for index, is_wanted in enumerate(jax.tree.leaves(wanted)) if is_wanted]
    if not indices:
        return old

    def afresh(stale: list[jax.Array]) -> list[jax.Array]:
        fresh = jax.tree.leaves(first())
        pairs = [(fresh[index], array) for index, array in zip(indices, stale, strict=True)]
        if any(map(arrays.is_offloaded, stale)):
            return offload.in_turns(lambda pair: arrays.store(*pair), pairs)
        return [arrays.store(*pair) for pair in pairs]

    for index, array in zip(indices, when(condition, afresh, [values[index] for index in indices]), strict=True):
        values[index] = array
    result: T = jax.tree.unflatten(structure, values)
    return result


@functools.partial(jax.jit, static_argnums=0)
def caught_up(plan: Plan, leaves: Flat, state: State) -> State:
    """`following` outside an update, for code that is about to read the copies."""
    mesh = arrays.mesh_of((leaves, state))
    plan = arrays.seen_from(plan, mesh)

    def follow(leaves: Flat, state: State) -> State:
        return blueprint.constrain_state(plan, following(plan, leaves, state))

    return arrays.on_mesh(mesh, follow, leaves, state, out_specs=lambda: arrays.type_specs(state))
