"""A learner as an optax transformation, for trainers that own the loop."""

import dataclasses
import inspect
from collections.abc import Callable
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from learners.config.schema import Config
from learners.core.arrays.numerics import is_narrow
from learners.core.gradients import replicas, stages_of
from learners.core.gradients.loss import Loss
from learners.core.gradients.replicas import AxisName
from learners.core.gradients.stage import Gradients, Objective
from learners.core.parts import PARTS, parts_of
from learners.core.plan import PARAMS, Flat, LeafKey, Plan, PyTree, by_collection, label
from learners.core.step import Call
from learners.core.update import metrics
from learners.core.update.deltas import no_change
from learners.core.update.metrics import Metrics
from learners.errors import ConfigError, bullets
from learners.variables import stepping
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables, is_equinox, type_of
from learners.variables.learner_state import (
    LearnerState,
    arrays_of,
    as_state,
    assemble,
    nnx_annotation,
    partition_specs,
    states_in,
    with_arrays,
)
from learners.variables.stepping import Inputs, Names


@dataclasses.dataclass(frozen=True)
class Transformation:
    """The `init` and `update` of `CompositeLearner.as_optax`."""

    config: Config
    max_skips: int | None

    def __post_init__(self) -> None:
        if self.max_skips is not None and (type(self.max_skips) is not int or self.max_skips < 1):
            raise ConfigError(f"`max_skips` must be an integer of at least 1, or None; got {self.max_skips!r}.")
        _refuse_what_updates_cannot_express(self.config)

    def init(self, params: PyTree) -> LearnerState | optax.EmptyState:
        """Returns the first state, which is empty if there are no parameters."""
        # This is how optax asks which parts of a state are shaped like the parameters.
        if type(params).__name__ == "_ParamsPlaceholder":
            raise ConfigError(
                "`optax.tree.map_params` cannot map over this state, since each learner holds only its own leaves. "
                "For the state's shardings, take `learner.shardings({'params': params})[1]`."
            )
        params = _without_settings(params)
        if not jax.tree.leaves(params):
            return optax.EmptyState()
        binding = bind(self.config, {PARAMS: params})
        is_nnx = any(isinstance(binding.variables.boxes[key], nnx.Variable) for key in binding.plan.annotated)
        state = binding.init()
        return annotated(state) if is_nnx else state

    def update(
        self,
        updates: PyTree,
        state: LearnerState | optax.EmptyState,
        params: PyTree = None,
        *,
        only: Names | None = None,
        axis_name: AxisName = None,
        inputs: Inputs = None,
        weight: ArrayLike = 1,
        flush: ArrayLike = False,
        **extra: Any,
    ) -> tuple[PyTree, LearnerState | optax.EmptyState]:
        """Returns the deltas and the new state. Each keyword means what it does in `CompositeLearner.update`."""
        grads = Variables({PARAMS: updates}, "gradients")
        if isinstance(state, optax.EmptyState) and not grads.leaves:
            return updates, state
        state = as_state(state)

        # The deltas come back in the structure of `params`, or without those in that of the gradients.
        if params is None:
            template = grads
            flat_params = _stand_ins(state.plan, grads.leaves, replicas.read(axis_name))
        else:
            template = Variables({PARAMS: params})
            known_keys = state.plan.variables.keys() | grads.leaves.keys()
            flat_params = {key: param for key, param in template.leaves.items() if key in known_keys}
        view, state = stepping.open_state(self.config, by_collection(flat_params), state)

        step = stepping.make_step(state, only, axis_name, inputs, flush, after_update=None)
        call = step.call._replace(returns_deltas=True, max_skips=self.max_skips)
        if params is None:
            _refuse_readers_of_weights(call)
        if any(self.config.learners[learner].optimizer.searches for learner in call.learners):
            call = call._replace(value_fn=_as_objective(_pop_value_fn(extra), template, weight))
        step = step._replace(call=call)

        def through_stages(grads: PyTree) -> Gradients:
            value = extra.get("value")
            return stepping.from_gradients(step, view, grads, None, axis_name, weight, value, conjugate=False)

        gradients = through_stages(updates)
        if gradients.search_losses and "grad" in extra:  # in a chain, the updates that reach us are not the gradient
            true_grads = through_stages(extra["grad"]).grads
            losses = {learner: loss._replace(grads=true_grads) for learner, loss in gradients.search_losses.items()}
            gradients = gradients._replace(search_losses=losses)
        if gradients.loss is not None:
            extra["value"] = gradients.loss
        outcome, _ = stepping.apply(step, view, gradients, extra)

        deltas: dict[LeafKey, jax.Array | None] = dict.fromkeys(template.leaves)
        for key, param in flat_params.items():
            if key not in outcome.updates and _can_add_to(param):
                deltas[key] = no_change(param)
        deltas |= outcome.updates
        return template.rebuild(deltas)[PARAMS], with_arrays(state, outcome.state)


def metrics_of(opt_state: optax.OptState) -> Metrics:
    """Finds a learner's state inside an optax state, and returns the metrics that need no gradient.

    They are the counts `updates`, `total_skips` and `consecutive_skips`, and the rates and scheduled values of the last
    update, named as `step` names them. A value that depends on an input is left out. It works under `jit`.

    Args:
        opt_state: the state of `as_optax()`, or any pytree around it: a chain's state, a TrainState or an optimizer.

    Example:
        >>> import jax.numpy as jnp, learners, optax
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> tx, params = optax.chain(optax.clip(1), learner.as_optax()), {"w": jnp.ones(())}
        >>> _, opt_state = tx.update(params, tx.init(params))
        >>> {name: value.item() for name, value in learners.metrics_of(opt_state).items()}
        {'a/learning_rate': 0.25, 'consecutive_skips': 0, 'total_skips': 0, 'updates': 1}
    """
    states = states_in(opt_state)
    if not states:
        raise ConfigError(
            f"This {type(opt_state).__name__} holds no learner's state. Pass the state of `learner.as_optax()`, or of "
            "a chain around it. In NNX that is `optimizer.opt_state`, and not `nnx.state(optimizer)`."
        )
    if len(states) > 1:
        raise ConfigError(f"This optax state holds the states of {len(states)} learners. Pass the part with one.")
    return dict(metrics.of_state(states[0].plan, arrays_of(states[0])))


def annotated(state: LearnerState) -> LearnerState:
    """Puts each split array into a variable with its annotation. NNX's sharding helpers look nowhere else."""

    def annotate(array: jax.Array, spec: PartitionSpec) -> PyTree:
        metadata = nnx_annotation(spec)
        return nnx.Variable(array, **metadata) if metadata else array

    return assemble(state.plan, map(annotate, jax.tree.leaves(state), partition_specs(state.plan)))


def _refuse_what_updates_cannot_express(config: Config) -> None:
    reasons = []
    for index, rule in enumerate(config.rules):
        if rule.update == "state":
            reasons.append(f"rules[{index}].update: optax has no way to pass state updates")
    reasons += [stage.not_in_optax for stage in stages_of(config) if stage.not_in_optax]
    for learner, options in config.learners.items():
        for part in PARTS:
            if part.not_in_optax and part.is_enabled(config, options):
                reasons.append(f"learners.{learner}.{part.not_in_optax}")
    if reasons:
        raise ConfigError(f"{config.source}: `as_optax` cannot express:{bullets(reasons)}\nUse `update` or `step`.")


def _without_settings(params: PyTree) -> PyTree:
    """Puts None for each leaf that is no weight. In an Equinox module a Python number is none, as a dropout rate."""

    def keep_array(leaf: object) -> object:
        return leaf if hasattr(leaf, "dtype") else None

    def keep_weights(node: object) -> object:
        return node if isinstance(node, Number) else jax.tree.map(keep_array, node)

    return jax.tree.map(keep_weights, params, is_leaf=is_equinox)


def _can_add_to(leaf: Value) -> bool:
    """Returns False for a PRNG key, to which not even 0 can be added. Its delta is None."""
    _, dtype = type_of(leaf)
    return not jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _stand_ins(plan: Plan, grads: Flat, axes: replicas.Axes) -> Flat:
    """Returns zeros that stand in for parameters which the caller has not passed, typed as those would be."""
    zeros = {}
    for key, (shape, dtype) in plan.types.items():
        if key in grads and jnp.shape(grads[key]) == shape and not axes:
            zeros[key] = jnp.zeros_like(grads[key], dtype)
        else:
            zeros[key] = jnp.zeros(shape, dtype)
    return zeros


def _refuse_readers_of_weights(call: Call) -> None:
    """Refuses an update without `params` if anything in it would read them."""
    plan = call.plan
    readers = [f"the average '{name}'" for name in plan.averaged]
    for name in call.learners:
        parts = [part for part in parts_of(plan, name) if part.reads_weights]
        readers += [f"learner '{name}' ({part.title or part.name})" for part in parts]
        narrow = [leaf for leaf in plan.owned[name] if is_narrow(leaf.dtype)]
        if narrow and plan.config.learners[name].rounds_weights_stochastically:
            readers.append(f"the stochastic rounding of {label(narrow[0].key)}, which `rounding: nearest` turns off,")
    if readers:
        raise ConfigError(f"Call `tx.update(grads, state, params)`, since {readers[0]} reads the parameters.")


def _pop_value_fn(extra: dict[str, Any]) -> Callable[[PyTree], jax.Array]:
    """Takes the loss out of the keywords, together with those that its signature names, as optax's searches do."""
    if extra.get("value") is None or extra.get("value_fn") is None:
        raise ConfigError(
            "A line search needs optax's keywords: call "
            "`tx.update(grads, state, params, value=loss, grad=grads, value_fn=loss_of_params)`."
        )
    value_fn = extra.pop("value_fn")
    names = inspect.signature(value_fn).parameters.keys() & (extra.keys() - {"value", "grad"})
    arguments = {name: extra.pop(name) for name in sorted(names)}
    return lambda params: value_fn(params, **arguments)


def _as_objective(value_fn: Callable[[PyTree], jax.Array], params: Variables, weight: ArrayLike) -> Objective:
    """Turns optax's `value_fn` into the loss function that the gradient stages take."""

    def objective(leaves: Flat, batch: None, rng: jax.Array | None) -> tuple[jax.Array, Loss]:
        value = value_fn(params.rebuild(leaves)[PARAMS])
        return value, Loss(value, state_updates={}, weight=weight)

    return objective
