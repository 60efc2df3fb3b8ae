"""Proposes changes to a config that free device memory. The savings are worked out from shapes, without compiling."""

import dataclasses
from collections.abc import Mapping

from jax.sharding import PartitionSpec

from learners.config import trial
from learners.config.schema import Config, Learner
from learners.core.arrays import specs
from learners.core.plan import Plan
from learners.reports.explain import explain

_Change = Mapping[str, object]
"""New values for some keys of one learner or one average."""

_CHANGES_TO_AVERAGES: list[_Change] = [{"offload": True}, {"dtype": "bfloat16", "rounding": "stochastic"}]


@dataclasses.dataclass(frozen=True)
class Saving:
    """A change to the config, and the bytes that it frees on one chip."""

    change: str
    bytes: int


def propose_savings(plan: Plan, used_bytes: Mapping[str, int], is_train_step: bool) -> list[Saving]:
    """Returns the changes that free memory, with the largest saving first. `used_bytes` is `FitReport.bytes`."""
    changed_plans = _sharding_changes(plan) | _state_changes(plan)
    current_bytes = _resident_bytes(plan)
    savings = [
        Saving(change, current_bytes - _resident_bytes(changed_plan)) for change, changed_plan in changed_plans.items()
    ]
    if is_train_step:
        savings.append(_doubling_microbatches(plan.config, used_bytes))
    savings.sort(key=lambda saving: saving.bytes, reverse=True)
    return [saving for saving in savings if saving.bytes > 0]


def _resident_bytes(plan: Plan) -> int:
    """Returns the memory that the variables and the state take on one chip."""
    explanation = explain(plan)
    return explanation.variable_bytes_per_device + explanation.state_bytes_per_device


def _sharding_changes(plan: Plan) -> dict[str, Plan]:
    """Returns plans that split the state, or the variables, over every mesh axis. Each key describes its change."""
    assert plan.layout is not None
    mesh = plan.layout.mesh

    sharding = plan.config.sharding.model_copy(update={"state_axes": mesh.axis_names})
    with_split_state = _replace_section(plan, "sharding", sharding)

    split_specs = tuple(
        specs.split_over(mesh, plan.specs[key] or PartitionSpec(), variable.shape, mesh.axis_names)
        for key, variable in plan.variables.items()
    )
    with_split_variables = dataclasses.replace(plan, layout=plan.layout._replace(specs=split_specs))

    return {
        f"sharding.state_axes=[{','.join(mesh.axis_names)}]": with_split_state,
        "split the variables over every mesh axis, with sharding.rules or an `fsdp` axis": with_split_variables,
    }


def _state_changes(plan: Plan) -> dict[str, Plan]:
    """Returns plans that offload or narrow the state of one learner or average. Each key describes its change."""
    plans = {}
    for name in plan.owned:
        for change in _changes_to_learner(plan.config.learners[name]):
            plans[_as_overrides(f"learners.{name}", change)] = _apply_change(plan, "learners", name, change)
    for name in plan.averaged:
        for change in _CHANGES_TO_AVERAGES:
            plans[_as_overrides(f"averages.{name}", change)] = _apply_change(plan, "averages", name, change)
    return plans


def _changes_to_learner(learner: Learner) -> list[_Change]:
    """Returns the changes that save memory and are safe for the learner's optimizer."""
    changes: list[_Change] = [{"offload": True}]
    # The rounding is stochastic, since moments and weights that move slowly would stall if rounded to the nearest.
    if not trial.why_not_narrowed(learner.optimizer):
        changes.append({"state_dtype": "int8", "rounding": "stochastic"})
        changes.append({"state_dtype": "bfloat16", "rounding": "stochastic"})
    if learner.master_weights and _tolerates_rounded_weights(learner):
        changes.append({"master_weights": False, "rounding": "stochastic"})
    return changes


def _tolerates_rounded_weights(learner: Learner) -> bool:
    """Returns whether the optimizer is known to work on weights that are rounded stochastically.

    An optimizer that steers by the weights, or measures how far they have come, would take the noise for a signal.
    """
    all_traits = [transform.traits for transform in learner.optimizer.walk() if transform.has_state]
    return all(traits.tracks_weights is False and traits.couples_leaves is False for traits in all_traits)


def _doubling_microbatches(config: Config, used_bytes: Mapping[str, int]) -> Saving:
    """Guesses the saving of twice as many microbatches: they halve the activations, and may add an accumulator."""
    count, group_size = config.parts_of_a_batch
    key = "microbatches.count" if group_size > 1 else "microbatches"
    accumulator_bytes = used_bytes["variables"] if count == 1 else 0
    return Saving(f"{key}={2 * count}", used_bytes["temporaries"] // 2 - accumulator_bytes)


def _apply_change(plan: Plan, section: str, name: str, change: _Change) -> Plan:
    """Returns the plan with a change to one entry of the config's `learners` or `averages`."""
    entries = getattr(plan.config, section)
    changed_entry = entries[name].model_copy(update=change)
    return _replace_section(plan, section, entries | {name: changed_entry})


def _replace_section(plan: Plan, section: str, value: object) -> Plan:
    config = plan.config.model_copy(update={section: value})
    return dataclasses.replace(plan, config=config)


def _as_overrides(prefix: str, change: _Change) -> str:
    """Writes a change as on the command line, such as `learners.main.offload=true`."""
    return " ".join(f"{prefix}.{key}={str(value).lower()}" for key, value in change.items())
