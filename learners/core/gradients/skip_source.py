"""Where a skip came from: which leaves, which learner, or the loss.

Metrics are numbers, so each possible source has a code. On a skipped step the device gives each source a score, and
reports the codes of the highest few. `sentence` turns those back into words on the host.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.core.arrays import codec, control, placing, varying
from learners.core.arrays.numerics import Condition, any_of, finite_where_changed, negate, norm, norm_of_each
from learners.core.gradients.stage import Check
from learners.core.plan import Flat, LeafSpec, Plan, label
from learners.core.state import SkipReason
from learners.core.step import Step
from learners.errors import ConfigError, printable

_MOST_NAMED = 3
METRICS = ("skip_culprits", *(f"skip_culprit_{index + 1}" for index in range(_MOST_NAMED)))
"""The metrics that hold the number of sources, and the codes of the first few."""
LOSS = "the loss"
# If a norm is too large, a leaf is named if it has this share of the largest leaf's gradient norm.
_LEAST_SHARE = 0.3

_SENTENCES = {
    SkipReason.GRADIENT: "The gradient is not finite, or its norm overflows",
    SkipReason.STATE_UPDATE: "A state update is not finite",
    SkipReason.RESULT: "The optimizer's result would not be finite",
    SkipReason.NORM: "The gradient norm is above `skip.max_norm`",
    SkipReason.SPIKE: "There is a spike",
    SkipReason.EMPTY_BATCH: "The batch is empty: its `Loss.weight` is 0",
    SkipReason.HYPERPARAMETER: "A hyperparameter has a value that the config would refuse",
    SkipReason.LOSS: "The loss is not finite",
    SkipReason.REPLICA: "One replica's accumulated gradients have replaced the others'",
    SkipReason.WORKER: "Another worker skipped a step on which all were to sync",
}


class Suspect(NamedTuple):
    """A possible source of a skip. Its `repr` enters the codes, which stored metrics hold."""

    learner: str | None
    subject: str | None = None
    """The name of a leaf or a layer, or `LOSS`. None stands for the learner as a whole."""


_Scores = tuple[list[Suspect], list[Any]]
"""Suspects, and arrays whose elements are their scores in the same order. A score above 0 marks a source."""

# It is filled by every plan that is traced, since `explain_skip` gets only metrics, and a learner holds no model.
_suspects_by_code: dict[int, Suspect] = {}


@functools.lru_cache(maxsize=32)
def _codes(plan: Plan) -> dict[Suspect, int]:
    """Numbers a plan's suspects. The codes are the same in every process, and differ between models."""
    suspects = [suspect for leaf in plan.leaves for suspect in _suspects_in(leaf)]
    for learner in plan.owned:
        suspects += [Suspect(learner), Suspect(learner, LOSS)]
    first_code = zlib.crc32(repr(suspects).encode()) % 2**23 + 1  # small enough to be exact in float32
    by_code = dict(enumerate(suspects, first_code))
    _suspects_by_code.update(by_code)
    return {suspect: code for code, suspect in by_code.items()}


def _suspects_in(leaf: LeafSpec) -> list[Suspect]:
    """Returns one suspect for each layer of a stacked leaf, or one for a plain leaf."""
    return [Suspect(leaf.learner, label(member.key)) for member in leaf.members]


def find_if(
    is_skipped: Condition,
    step: Step,
    reason: jax.Array,
    partial_norms: Flat,
    state_updates: Flat,
    variables: Flat,
    checks: Mapping[Suspect, list[Check]],
) -> jax.Array:
    """Returns the values of `METRICS`, which are 0 unless the step is skipped.

    Args:
        is_skipped: whether to search at all.
        step: the step that is judged.
        reason: the `SkipReason` whose source is wanted.
        partial_norms: those of the gradients.
        state_updates: the new values that the step was to write.
        variables: the variables before the step.
        checks: the checks that concern one suspect each.
    """

    @jax.named_scope("skip_source")
    def find(_: jax.Array) -> jax.Array:
        has_failed = {suspect: _has_failed(suspect_checks, reason) for suspect, suspect_checks in checks.items()}
        all_scores = [
            _score_gradients(step, reason, partial_norms, has_failed),
            _score_state_updates(step.plan, reason, state_updates, variables),
            _score_checks(reason, has_failed),
        ]
        return _highest(step, all_scores)

    no_source = jnp.zeros(len(METRICS), jnp.int32)
    is_split = not all(placing.is_replicated(step.plan, key, array) for key, array in partial_norms.items())
    needs_collectives = is_split or step.accumulates_per_replica
    if needs_collectives or control.is_large((partial_norms, state_updates)):
        return control.branch(is_skipped, find, no_source)
    return control.when(is_skipped, find, no_source)


def _has_failed(checks: list[Check], reason: jax.Array) -> Condition:
    """Returns whether one of these checks has failed with the very reason that the step reports."""
    failures = [(reason == check_reason) & negate(ok) for check_reason, ok in checks]
    return any_of(*failures)


def _score_gradients(
    step: Step, reason: jax.Array, partial_norms: Flat, has_failed: Mapping[Suspect, Condition]
) -> _Scores:
    """Scores each leaf and layer that trains: 1 if its gradient is not finite, or its norm if that is too large."""
    learners = step.call.learners
    leaves = [step.plan.by_key[key] for key in step.call.trained]
    stacked = [leaf for leaf in leaves if leaf.layers]
    plain = [leaf for leaf in leaves if not leaf.layers]
    suspects = [suspect for leaf in stacked + plain for suspect in _suspects_in(leaf)]

    stacked_norms = [leaf.map_members(lambda layer: norm([layer]), partial_norms[leaf.key]) for leaf in stacked]
    plain_norms = norm_of_each([partial_norms[leaf.key] for leaf in plain])
    norms = _concatenate([*stacked_norms, plain_norms])

    owners = np.array([learners.index(str(suspect.learner)) for suspect in suspects], int)
    is_active = _concatenate([step.is_active(learner) for learner in learners])[owners] > 0
    has_spiked = _concatenate([has_failed.get(Suspect(learner), False) for learner in learners])[owners] > 0
    norms = jnp.where(is_active, norms, 0)

    is_too_large = (reason == SkipReason.NORM) | ((reason == SkipReason.SPIKE) & has_spiked)
    large_norms = jnp.where(is_too_large, norms, 0)
    large_norms = jnp.where(large_norms >= _LEAST_SHARE * large_norms.max(initial=0), large_norms, 0)
    return suspects, [jnp.where(reason == SkipReason.GRADIENT, ~jnp.isfinite(norms), large_norms)]


def _score_state_updates(plan: Plan, reason: jax.Array, state_updates: Flat, variables: Flat) -> _Scores:
    """Scores each leaf and layer that is written: 1 if its new value is not finite."""
    suspects = []
    scores = []
    for key, old in codec.take(plan, variables, state_updates).items():
        leaf = plan.by_key[key]
        check = finite_where_changed if leaf.layer_axis is None else jax.vmap(finite_where_changed, leaf.layer_axis)
        is_bad = jnp.logical_not(check(state_updates[key], old))
        is_bad = jnp.broadcast_to(is_bad, (len(leaf.members),))
        suspects += _suspects_in(leaf)
        scores.append(is_bad & (reason == SkipReason.STATE_UPDATE))
    return suspects, scores


def _score_checks(reason: jax.Array, has_failed: Mapping[Suspect, Condition]) -> _Scores:
    """Scores whole learners and the loss: 1 if a check of theirs has failed, and no single leaves can be named."""
    scores = []
    for suspect, failed in has_failed.items():
        is_learner = suspect.subject is None
        names_leaves = (reason == SkipReason.GRADIENT) | ((reason == SkipReason.SPIKE) & is_learner)
        scores.append(~names_leaves & failed)
    return list(has_failed), scores


def _highest(step: Step, all_scores: list[_Scores]) -> jax.Array:
    """Returns the number of sources, followed by the codes of those with the highest scores."""
    suspects = [suspect for some_suspects, _ in all_scores for suspect in some_suspects]
    arrays = [array for _, some_arrays in all_scores for array in some_arrays]
    # The padding lets `top_k` work on fewer suspects than it names.
    scores = jax.lax.stop_gradient(_concatenate([*arrays, jnp.zeros(_MOST_NAMED)]))
    code_of = _codes(step.plan)
    codes = jnp.array([code_of[suspect] for suspect in suspects] + [0] * _MOST_NAMED, jnp.int32)
    if step.accumulates_per_replica:
        scores = jax.lax.pmax(varying.along(scores, step.call.axes), step.call.axes)

    top_scores, indices = jax.lax.top_k(scores, _MOST_NAMED)
    count = jnp.sum(scores > 0, dtype=jnp.int32)
    return jnp.append(count, jnp.where(top_scores > 0, codes[indices], 0))


def _concatenate(values: list[Any]) -> jax.Array:
    """Joins any number of scalars and arrays into one float32 vector."""
    vectors = [jnp.ravel(value).astype(jnp.float32) for value in values]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *vectors])


def sentence(metrics: Mapping[str, Any]) -> str:
    """Says in words why the step with these metrics was skipped, and where."""
    if "skip_reason" not in metrics:
        raise ConfigError(
            "These metrics have no `skip_reason`. Under `as_optax()`, which keeps none, pass the step's gradients to "
            "`learner.update({'params': params}, opt_state, grads)`, and explain the metrics that it returns."
        )
    if np.ndim(metrics["skip_reason"]):
        raise ConfigError("`explain_skip` takes the metrics of one step of one run. Index or unreplicate several.")
    reason = SkipReason(int(metrics["skip_reason"]))
    if reason == SkipReason.NONE:
        return "The step was not skipped."

    count, *codes = (int(metrics.get(name, 0)) for name in METRICS)
    sources = [_suspects_by_code[code] for code in codes if code in _suspects_by_code]
    if not sources:
        return f"{_SENTENCES[reason]}."
    places = _places(sources)
    if count > len(sources):
        places.append(f"{count - len(sources):,} more")
    return printable(f"{_SENTENCES[reason]}, in {' and in '.join(places)}.")


def _places(sources: list[Suspect]) -> list[str]:
    """Returns one phrase for each learner, such as "head/kernel, head/bias of learner 'main'"."""
    subjects_by_learner: dict[str | None, list[str]] = defaultdict(list)
    for learner, subject in sources:
        subjects = subjects_by_learner[learner]
        if subject and subject not in subjects:
            subjects.append(subject)

    places = []
    for learner, subjects in subjects_by_learner.items():
        words = [", ".join(subjects)] if subjects else []
        if learner:
            words.append(f"learner '{learner}'")
        places.append(" of ".join(words))
    return places


def reason_of(metrics: Mapping[str, float]) -> str:
    """Returns a step's `SkipReason` in lower-case words, such as "empty batch"."""
    return SkipReason(int(metrics["skip_reason"])).name.lower().replace("_", " ")


def without_culprits(metrics: Mapping[str, float]) -> dict[str, float]:
    """Leaves out the codes of a skip's sources, which mean nothing to a reader."""
    return {name: value for name, value in metrics.items() if name not in METRICS}
