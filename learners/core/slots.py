"""Names every array of a state by what it means, not by where it sits in the pytree."""

from collections import Counter, defaultdict
from typing import Any, Literal, NamedTuple

import jax
from jax.tree_util import KeyPath, SequenceKey

from learners.core import paths
from learners.core.plan import PARAMS, Key, Plan
from learners.core.state import LearnerState

Kind = Literal["variable", "counter", "clock", "optimizer", "master", "slow", "kfac", "spike", "average"]


class Slot(NamedTuple):
    kind: Kind
    owner: str = ""
    """The learner or the average."""
    name: str = ""
    """Such as `mu` or `count`."""
    leaf: Key | None = None
    """The variable that it belongs to. None if all leaves of its owner share it."""
    algorithm: str = ""
    cohort: int = 0


def algorithms(plan: Plan, learner: str) -> list[str]:
    """The identity of each stage of a chain. A repeated one is numbered."""
    seen: Counter[str] = Counter()
    labels = []
    for stage in plan.config.learners[learner].optimizer.stages:
        seen[stage.algorithm] += 1
        labels.append(_numbered(stage.algorithm, seen[stage.algorithm]))
    return labels


def _numbered(name: str, occurrence: int) -> str:
    return name if occurrence == 1 else f"{name}#{occurrence}"


def slots(plan: Plan, state: LearnerState) -> list[Slot]:
    """One slot for each of `jax.tree.leaves(state)`."""
    stages = {name: algorithms(plan, name) for name in plan.owned}
    split = {(cohorts.learner, cohorts.stage) for cohorts in plan.cohorts}
    places: dict[Any, list[KeyPath]] = defaultdict(list)

    def optimizer_slot(owner: str, stage: int, at: KeyPath) -> Slot:
        cohort = 0
        if (owner, stage) in split:
            cohort, at = int(at[1].key), at[2:]  # optax.partition's `inner_states[label]`
        before, leaf, after = paths.locate(plan, at)
        # Positions in a chain and the wrappers of masks are optax's layout, and change with hyperparameters.
        words = [
            w for w in paths.names(tuple(k for k in before if not isinstance(k, SequenceKey))) if w != "inner_state"
        ]
        name = ".".join(words) or "state"
        if before not in (same_name := places[owner, stage, cohort, name]):
            same_name.append(before)
        name = ".".join((_numbered(name, same_name.index(before) + 1), *paths.names(after)))
        return Slot("optimizer", owner, name, leaf and leaf.key, stages[owner][stage], cohort)

    def slot(at: KeyPath) -> Slot:
        match paths.names(at[:3]), paths.names(at[3:]):
            case (name,), _:
                return Slot("counter", name=name)
            case ("averages", owner, "copies"), (collection, path):
                return Slot("average", owner, "copy", (collection, path))
            case ("averages", owner, name), _:
                return Slot("average", owner, name)
            case (_, owner, "optimizer"), (stage, *_):
                return optimizer_slot(owner, int(stage), at[4:])
            case (_, owner, "master" | "slow" as kind), (path,):
                return Slot(kind, owner, leaf=(PARAMS, path))  # type: ignore[arg-type]
            case (_, owner, "kfac"), ("layers", path, *rest):
                return Slot("kfac", owner, ".".join(rest), (PARAMS, path))
            case (_, owner, "kfac" | "spike" as kind), (name,):
                return Slot(kind, owner, name)  # type: ignore[arg-type]
            case (_, owner, name), _:
                return Slot("clock", owner, name)
        raise AssertionError(at)

    return [slot(at) for at, _ in jax.tree.leaves_with_path(state)]
