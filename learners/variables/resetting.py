"""`reset`: starts some of the state afresh, and copies an average into the live weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from learners.config import values
from learners.config.selector import Selector
from learners.errors import ConfigError, listing, suggest
from learners.plan import Plan, misses
from learners.planning import blueprint
from learners.update import resets
from learners.variables import shardings
from learners.variables.binding import Binding
from learners.variables.containers import Variables
from learners.variables.state import LearnerState, arrays_of, assemble, with_arrays

Selection = str | Mapping[str, Any] | None


def reset(
    view: Variables, state: LearnerState, names: Sequence[str], select: Selection, weights_from: str | None
) -> tuple[Variables, LearnerState]:
    plan, config, selector = state.plan, state.plan.config, _read(select)
    for name in names:
        if name not in config.learners and name not in config.averages:
            known = [*config.learners, *config.averages]
            raise ConfigError(f"There is no learner '{name}', and no such average. {suggest(name, known)}")
    if weights_from is not None and weights_from not in config.averages:
        raise ConfigError(
            f"weights_from: there is no average '{weights_from}'. {suggest(weights_from, config.averages)}"
        )
    learners = tuple(name for name in plan.owned if name in names)
    averages = tuple(name for name in plan.averaged if name in names and name not in config.learners)
    if select is not None:
        _check(plan.unrolled, learners, (*averages, *([weights_from] if weights_from else [])), selector)

    split = resets.with_cohorts(plan, learners, selector)
    if split != plan:
        plan, state = split, assemble(split, jax.tree.leaves(resets.regrouped(plan, split, arrays_of(state))))
    if weights_from is not None:
        _check_trackers(plan, [name for name in plan.owned if name not in learners], weights_from, selector)
        leaves, arrays = resets.take_average(plan, weights_from, selector, plan.moving(view.leaves), arrays_of(state))
        view, state = Variables(view.rebuild(leaves)), with_arrays(state, arrays)
    wanted = tuple(resets.entries_to_reset(plan, learners, averages, selector))
    binding = Binding(view, plan, shardings.find(view)[0] if plan.layout else None).with_copying_averages()
    entries, new = blueprint.of(plan).entries, jax.tree.leaves(state)
    for index, fresh in zip(wanted, binding.first_values(wanted), strict=True):
        key = entries[index].slot.leaf
        whole = key is None or all(resets.picked(plan.by_key[key], selector))
        new[index] = fresh if key is None or whole else resets.select(plan.by_key[key], selector, fresh, new[index])
    return view, with_arrays(state, blueprint.of(plan).assemble(new))


def _read(select: Selection) -> Selector:
    keys = {"match": select} if isinstance(select, str) else select
    try:
        return Selector.model_validate({} if keys is None else keys)
    except ValueError as error:
        problems = (": ".join(map(str, ("select", *place, text))) for place, text in values.located(error))
        raise ConfigError(listing(problems, separator="\n")) from None


def _check(twin: Plan, learners: Sequence[str], averages: Sequence[str], selector: Selector) -> None:
    leaves = [leaf for name in learners for leaf in twin.owned[name]]
    leaves += [leaf for name in averages for leaf in twin.averaged[name]]
    if not selector.optional and not any(leaf.fits(selector) for leaf in leaves):
        raise ConfigError(f"select: {misses(selector, leaves, f'leaf of {listing([*learners, *averages])}')}")


def _check_trackers(plan: Plan, learners: Sequence[str], average: str, selector: Selector) -> None:
    """An optimizer that computes the weights from sums of its own would lead them straight back."""
    with_copies = {e.slot.owner for e in blueprint.of(plan).entries if e.role == "weights" and e.slot.algorithm}
    written = {leaf.learner for leaf in plan.unrolled.averaged[average] if leaf.fits(selector)}
    for name in learners:
        tracker = plan.config.learners[name].optimizer.first_with("tracks_weights")
        if tracker and name in written and name not in with_copies:
            raise ConfigError(
                f"weights_from: {tracker} keeps its own track of the weights, and would undo that. Reset learner "
                f"'{name}' in the same call."
            )
