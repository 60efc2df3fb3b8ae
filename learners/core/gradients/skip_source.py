"""What caused a skip: found on the device as a few numbers, and put into words on the host."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.core.arrays import codec, control, placing, varying
from learners.core.arrays.numerics import Condition, any_of, each_norm, finite_where_changed, negate, norm
from learners.core.gradients.stage import Call, Check
from learners.core.plan import Flat, Plan, label
from learners.core.state import SkipReason
from learners.errors import ConfigError, printable

_NAMED = 3
METRICS = ("skip_culprits", *(f"skip_culprit_{n + 1}" for n in range(_NAMED)))
"""How many there are, and the codes of the first few."""
LOSS = "the loss"
_LEAST_SHARE = 0.3
"""Of the largest leaf's gradient norm, for another to share the blame for a large one."""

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
    learner: str | None
    subject: str | None = None
    """A leaf or a layer, or `LOSS`. None for the learner as a whole."""


_by_code: dict[int, Suspect] = {}
"""Of every plan that has been traced. Metrics are numbers, and a learner holds no model."""


@functools.lru_cache(maxsize=32)
def _codes(plan: Plan) -> dict[Suspect, int]:
    """They are the same in every process, differ between models, and are exact in float32."""
    suspects = [Suspect(leaf.learner, label(member.key)) for leaf in plan.leaves for member in leaf.members]
    suspects += [Suspect(name, subject) for name in plan.owned for subject in (None, LOSS)]
    codes = dict(enumerate(suspects, zlib.crc32(repr(suspects).encode()) % 2**23 + 1))
    _by_code.update(codes)
    return {suspect: code for code, suspect in codes.items()}


def find_if(
    is_skipped: Condition,
    call: Call,
    reason: jax.Array,
    sizes: Flat,
    written: Flat,
    before: Flat,
    checks: Mapping[Suspect, list[Check]],
) -> jax.Array:
    """The values of `METRICS`, which are 0 unless the step is skipped. `sizes` are those of `Call.sizes`."""
    nobody = jnp.zeros(len(METRICS), jnp.int32)
    find = functools.partial(_find, call, reason, sizes, written, before, checks)
    is_split = not all(placing.is_whole(call.plan, key, size) for key, size in sizes.items())
    is_costly = is_split or call.keeps_gradients_apart or control.is_large((sizes, written))
    return (control.branch if is_costly else control.when)(is_skipped, lambda _: find(), nobody)


@jax.named_scope("blame")
def _find(
    call: Call, reason: jax.Array, sizes: Flat, written: Flat, before: Flat, checks: Mapping[Suspect, list[Check]]
) -> jax.Array:
    plan, failed = call.plan, {x: _has_failed(own, reason) for x, own in checks.items()}
    leaves = [plan.by_key[key] for key in plan.trained(call.only)]
    stacked, plain = [leaf for leaf in leaves if leaf.layers], [leaf for leaf in leaves if not leaf.layers]

    # A score above 0 is blame, and the highest are named.
    suspects = [Suspect(leaf.learner, label(member.key)) for leaf in stacked + plain for member in leaf.members]
    by_layer = [leaf.of_members(lambda x: norm([x]), sizes[leaf.key]) for leaf in stacked]
    norms = _joined([*by_layer, each_norm([sizes[leaf.key] for leaf in plain])])
    owners = np.array([call.only.index(str(x.learner)) for x in suspects], int)
    norms = jnp.where(_joined([call.running[name] for name in call.only])[owners] > 0, norms, 0)
    has_spiked = _joined([failed.get(Suspect(name), False) for name in call.only])[owners] > 0
    large = jnp.where((reason == SkipReason.NORM) | ((reason == SkipReason.SPIKE) & has_spiked), norms, 0)
    large = jnp.where(large >= _LEAST_SHARE * large.max(initial=0), large, 0)
    scores: list[Any] = [jnp.where(reason == SkipReason.GRADIENT, ~jnp.isfinite(norms), large)]

    for key, old in codec.take(plan, before, written).items():
        leaf, axis = plan.by_key[key], plan.by_key[key].layer_axis
        holds = jax.vmap(finite_where_changed, axis) if axis is not None else finite_where_changed
        suspects += [Suspect(leaf.learner, label(member.key)) for member in leaf.members]
        is_bad = jnp.broadcast_to(jnp.logical_not(holds(written[key], old)), (len(leaf.members),))
        scores.append(is_bad & (reason == SkipReason.STATE_UPDATE))
    for suspect, has_failed in failed.items():
        has_leaves = (reason == SkipReason.GRADIENT) | ((reason == SkipReason.SPIKE) & (suspect.subject is None))
        suspects.append(suspect)
        scores.append(~has_leaves & has_failed)

    padded = jax.lax.stop_gradient(_joined([*scores, jnp.zeros(_NAMED)]))
    if call.keeps_gradients_apart:
        padded = jax.lax.pmax(varying.along(padded, call.axes), call.axes)
    codes = jnp.array([*map(_codes(plan).get, suspects), *[0] * _NAMED], jnp.int32)
    highest, indices = jax.lax.top_k(padded, _NAMED)
    return jnp.append(jnp.sum(padded > 0, dtype=jnp.int32), jnp.where(highest > 0, codes[indices], 0))


def _has_failed(checks: list[Check], reason: jax.Array) -> Condition:
    return any_of(*((reason == why) & negate(holds) for why, holds in checks))


def _joined(values: list[Any]) -> jax.Array:
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *(jnp.ravel(x).astype(jnp.float32) for x in values)])


def sentence(metrics: Mapping[str, Any]) -> str:
    if "skip_reason" not in metrics or np.ndim(metrics["skip_reason"]):
        raise ConfigError("`explain_skip` takes the metrics of one step of one run. Index or unreplicate several.")
    reason = SkipReason(int(metrics["skip_reason"]))
    if reason == SkipReason.NONE:
        return "The step was not skipped."
    count, *codes = (int(metrics.get(name, 0)) for name in METRICS)
    named = [_by_code[code] for code in codes if code in _by_code]
    by_learner: dict[str | None, list[str]] = defaultdict(list)
    for learner, subject in named:
        by_learner[learner] += [subject] if subject else []
    places = [
        " of ".join(filter(None, (", ".join(dict.fromkeys(subjects)), learner and f"learner '{learner}'")))
        for learner, subjects in by_learner.items()
    ]
    places += [f"{count - len(named):,} more"] if count > len(named) > 0 else []
    return printable(f"{_SENTENCES[reason]}{', in ' if places else ''}{' and in '.join(places)}.")


def reason_of(metrics: Mapping[str, float]) -> str:
    return SkipReason(int(metrics["skip_reason"])).name.lower().replace("_", " ")


def without_culprits(metrics: Mapping[str, float]) -> dict[str, float]:
    """Leaves out the codes of the culprits, which mean nothing to a reader."""
    return {name: value for name, value in metrics.items() if name not in METRICS}
