"""`CompositeLearner`: the pure core, offered on variables in whatever container they come."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from learners.adapters import optax as optax_adapter
from learners.config.load import ConfigLike, load_config
from learners.config.schema import Config
from learners.config.selector import Selection
from learners.errors import ConfigError, listing, suggest
from learners.gradients import backward, blame, replicas, staged
from learners.gradients.loss import Loss, as_loss, require_reductions
from learners.gradients.replicas import AxisName
from learners.gradients.stage import Call, Gradients
from learners.plan import RNGS, Flat, PyTree
from learners.reports.explain import Explanation, explain
from learners.update import composite, copies, keywords, sublearner
from learners.update.metrics import Metrics
from learners.variables import hooks, replication, resetting
from learners.variables.binding import bind, replan
from learners.variables.constants import OWN_RNGS, given_to
from learners.variables.containers import Variables, as_array, read_grads, read_state_updates
from learners.variables.hooks import AfterUpdate
from learners.variables.state import LearnerState, arrays_of, as_state, assemble, is_variable, with_arrays

Inputs = Mapping[str, ArrayLike] | None
Names = str | Iterable[str]
LossFunction = Callable[..., Loss | jax.Array]

_FOR_OPTIMIZERS = 2**31
"""No step has this number, so their keys differ from all of the loss's."""


class CompositeLearner:
    """Splits variables between optimizers by a config's rules, and updates them all or not at all.

    A learner holds nothing but its config. Its methods are pure, and work under `jit`, `vmap` and `scan`.

    Args:
        config: anything that `load_config` takes, such as a file, a recipe's name or a dict.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner({
        ...     "rules": [{"match": "frozen", "update": "none"}, {"learner": "rest"}],
        ...     "learners": {"rest": {"optimizer": {"name": "sgd", "learning_rate": 0.5}}},
        ... })
        >>> variables = {"params": {"frozen": jnp.ones(()), "w": jnp.ones(())}}
        >>> variables, state, metrics = learner.update(variables, learner.init(variables), {"w": jnp.ones(())})
        >>> float(variables["params"]["w"]), float(variables["params"]["frozen"])
        (0.5, 1.0)
    """

    def __init__(self, config: ConfigLike) -> None:
        self._config = load_config(config)

    @property
    def config(self) -> Config:
        """The validated config."""
        return self._config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompositeLearner) and self._config == other._config

    def __hash__(self) -> int:
        return hash(self._config)

    def __repr__(self) -> str:
        return f"CompositeLearner({self._config.source}: {listing(self._config.learners)})"

    def init(self, variables: PyTree, *, shardings: PyTree = None) -> LearnerState:
        """Creates the state, each array directly in its shards. Abstract variables give an abstract state.

        Args:
            variables: `{collection: pytree}`, or an `nnx.State`.
            shardings: the variables' shardings, for a traced call on an Auto mesh, which cannot see them.
        """
        return bind(self._config, variables, shardings).init()

    def shardings(self, variables: PyTree) -> tuple[PyTree, LearnerState]:
        """The shardings of the variables and of their state, as pytrees for `out_shardings` or `device_put`."""
        binding = bind(self._config, variables)
        of_state = assemble(binding.plan, (entry.sharding for entry in binding.abstract_entries()))
        return binding.variables.rebuild(binding.variable_shardings()), of_state

    def update(
        self,
        variables: PyTree,
        state: LearnerState,
        grads: PyTree,
        *,
        state_updates: PyTree = None,
        only: Names | None = None,
        axis_name: AxisName = None,
        inputs: Inputs = None,
        after_update: AfterUpdate | None = None,
        weight: ArrayLike = 1,
        flush: ArrayLike = False,
        **extra: Any,
    ) -> tuple[PyTree, LearnerState, Metrics]:
        """Makes one update from your gradients.

        Args:
            grads: shaped like `variables["params"]`, as `jax.grad` gives them. Leaves that do not train in this call
                may be None or absent.
            state_updates: new values for a part of the variables, such as batch statistics.
            only: the learner, or learners, to include. The others stand still, clocks and all.
            axis_name: the axis, or axes, of `pmap`, `shard_map` or `vmap` along which replicas share a batch. They
                all make the update of their mean. `()` says that there is nothing to average.
            inputs: values for the config's `inputs`, which may be traced. One that is left out has its default.
            after_update: `after_update(variables, aux)` gets the results of an accepted update, ahead of the averages,
                and returns state updates. `aux` is the loss's, and so is empty here. A hook that takes the
                keywords `step` or `inputs` gets the count of earlier updates, or the inputs' values.
            weight: how much data the gradients stand for, as `Loss.weight` says it. Accumulated calls and replicas are
                averaged by it.
            flush: under `accumulate`, ends the group with this call. It may be traced.
            **extra: for optimizers that take more than gradients, such as `value=loss`.

        Returns:
            The new variables, the new state, and a dict of metrics.
        """
        view, state = self._open(variables, state)
        call = _call(state, only, axis_name, inputs, flush, after_update)
        found = _from_gradients(call, view, grads, state_updates, axis_name, weight, extra, conjugate=True)
        outcome, metrics = _apply(call, view, found, extra, after_update)
        return view.rebuild(outcome.leaves), with_arrays(state, outcome.state), metrics

    def step(
        self,
        loss_fn: LossFunction,
        variables: PyTree,
        state: LearnerState,
        batch: PyTree = None,
        *,
        key: jax.Array | None = None,
        only: Names | None = None,
        axis_name: AxisName = None,
        inputs: Inputs = None,
        after_update: AfterUpdate | None = None,
        constants: PyTree = None,
        flush: ArrayLike = False,
        **extra: Any,
    ) -> tuple[PyTree, LearnerState, Metrics]:
        """Differentiates the loss by the leaves that train, and makes one update.

        The arguments that are not listed here are those of `update`.

        Args:
            loss_fn: `loss_fn(variables, batch, key)` returns a scalar or a `Loss`.
            batch: any pytree. With `microbatches`, the first axis of each array is split.
            key: a PRNG key. The loss gets a different one for each call, microbatch and replica, so the same `key` can
                serve a whole run. Without it, the loss gets None. An optimizer that reads `key=` gets one too.
            constants: any pytree or NNX module. The loss gets it as the keyword `constants`, whole in every
                microbatch, and with no gradient.

        Returns:
            The new variables, the new state, and a dict of metrics that includes `loss`.
        """
        view, state = self._open(variables, state)
        replicas.require_name(axis_name)
        call, loss_fn = _call(state, only, axis_name, inputs, flush, after_update), given_to(loss_fn, constants)
        weights = {name: as_array(x) for name, x in view.leaves.items()}

        def objective(leaves: Flat, batch: PyTree, key: jax.Array | None) -> tuple[jax.Array, Loss]:
            with _explaining_errors(is_nnx=isinstance(variables, nnx.State), has_key=key is not None):
                loss = as_loss(loss_fn(view.rebuild(leaves), batch, key))
            if call.splits_the_batch:
                require_reductions(loss)
            writes = read_state_updates(call.plan, leaves, loss.state_updates)
            return jnp.asarray(loss.value), dataclasses.replace(loss, state_updates=writes)

        compute = staged(call, functools.partial(backward.backward, call))
        own_key = None if key is None else jax.random.fold_in(key, call.state.step)
        found = compute(objective, weights, batch, own_key, sublearner.stage_state(call))
        replicas.refuse_shards(call.plan, weights, state.step, found.grads, axis_name)

        measured, aux, _ = found.reported
        extra = {"value": found.loss, **extra}
        if key is not None and keywords.is_read(call.plan, "key", extra | {"key": key}):
            extra["key"] = jax.random.fold_in(jax.random.fold_in(key, _FOR_OPTIMIZERS), call.state.step)
        outcome, metrics = _apply(call, view, found, extra, after_update)
        taken = measured.keys() & metrics.keys()
        if taken:
            raise ConfigError(f"The learner already reports {listing(sorted(taken))}. Rename your own metric.")
        metrics |= measured | ({"aux": aux} if aux else {})
        return view.rebuild(outcome.leaves), with_arrays(state, outcome.state), metrics

    def eval_variables(self, variables: PyTree, state: LearnerState, *, average: str | None = None) -> PyTree:
        """The variables to evaluate: a named average, or else those that lookahead, schedule-free or SAM keep.

        Leaves that have no such version are the live ones. All keep their dtypes and shardings.
        """
        view, state = self._open(variables, state)
        if average is not None and average not in state.averages:
            raise ConfigError(
                f"{self._config.source}: there is no average '{average}'. {suggest(average, state.averages)}"
            )
        return view.rebuild(copies.to_evaluate(state.plan, average, state.plan.moving(view.leaves), arrays_of(state)))

    @overload
    def reset(
        self, variables: PyTree, state: LearnerState, learner: Names, *, select: Selection = None
    ) -> LearnerState: ...
    @overload
    def reset(
        self, variables: PyTree, state: LearnerState, learner: Names, *, select: Selection = None, weights_from: str
    ) -> tuple[PyTree, LearnerState]: ...
    def reset(
        self,
        variables: PyTree,
        state: LearnerState,
        learner: Names,
        *,
        select: Selection = None,
        weights_from: str | None = None,
    ) -> LearnerState | tuple[PyTree, LearnerState]:
        """Starts the state of learners or averages afresh from these variables. Clocks, and so schedules, run on.

        Args:
            learner: the name of a learner or of an average, or several, or `()`.
            select: a regex, or a selector's keys, for the leaves to reset. Under an optimizer that counts steps they
                get a count of their own, which changes the state's structure the first time.
            weights_from: an average, which is first copied into the live weights.

        Returns:
            The new state. With `weights_from`, the new variables and the new state.
        """
        names = [learner] if isinstance(learner, str) else list(learner)
        view, state = resetting.reset(*self._open(variables, state), names, select, weights_from)
        return state if weights_from is None else (view.rebuild({}), state)

    def adopt(self, variables: PyTree, opt_state: optax.OptState, *, step: int | None = None) -> LearnerState:
        """Takes over the state of a plain, chained or partitioned optax optimizer that this config mirrors.

        `step` is the number of updates made so far, and is needed only if the optax state does not count them.
        """
        return optax_adapter.adopt(bind(self._config, variables), opt_state, step)

    def as_optax(self) -> optax.GradientTransformationExtraArgs:
        """This learner as an optax transformation of `params`. Its state is a `LearnerState`."""
        optax_adapter.refuse_what_deltas_cannot_express(self._config)

        def init(params: PyTree) -> LearnerState:
            return optax_adapter.init(bind(self._config, {"params": params}))

        def update(
            grads: PyTree,
            state: LearnerState,
            params: PyTree = None,
            *,
            only: Names | None = None,
            axis_name: AxisName = None,
            inputs: Inputs = None,
            weight: ArrayLike = 1,
            flush: ArrayLike = False,
            **extra: Any,
        ) -> tuple[PyTree, LearnerState]:
            if params is None:
                raise ConfigError("This transformation needs the parameters: call `tx.update(grads, state, params)`.")
            view, opened = self._open({"params": params}, state)
            call = _call(opened, only, axis_name, inputs, flush, None)
            found = _from_gradients(call, view, grads, None, axis_name, weight, extra, conjugate=False)
            outcome, _ = _apply(call, view, found, extra, None, as_optax=True)
            changes = view.rebuild(optax_adapter.complete(view.leaves, outcome.changes))["params"]
            return changes, with_arrays(opened, outcome.state)

        return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]

    def explain(self, variables: PyTree) -> Explanation:
        """Says what this config does to these variables. Print it, show it in a notebook, or call `to_dict`."""
        return explain(bind(self._config, variables).plan)

    def explain_skip(self, metrics: Mapping[str, Any]) -> str:
        """A sentence on why the step with these metrics was skipped: the reason, the learner and the leaves.

        It names up to three leaves or layers, and counts the others. Call it in the process that took the step.
        """
        return blame.sentence(metrics)

    def _open(self, variables: PyTree, state: LearnerState) -> tuple[Variables, LearnerState]:
        state, view = as_state(state), Variables(variables)
        view.check(state.plan)
        if state.plan.config != self._config:  # hyperparameters come from this learner, whoever made the state
            plan = replan(self._config, state.plan)
            state = assemble(plan, jax.tree.leaves(state, is_leaf=is_variable))
        replication.check_arrays(state.plan, state, view.leaves)
        return view, state


@contextlib.contextmanager
def _explaining_errors(is_nnx: bool, has_key: bool) -> Iterator[None]:
    """Python, Flax and JAX say what went wrong in a loss function, but cannot know how it was called."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TypeError) and "positional argument" in str(error):
            error.add_note("A loss is `loss_fn(variables, batch, key)`, or for an Optimizer `loss_fn(model, batch)`.")
        elif is_nnx and "Cannot mutate RngCount" in str(error):
            error.add_note(OWN_RNGS)
        elif not (is_nnx or has_key) and re.search(r"(?i)\bp?rng", str(error)):
            error.add_note("The loss function's key is None. Pass `key=` to `step` or `train_step`.")
        raise


def _call(
    state: LearnerState,
    only: Names | None,
    axis_name: AxisName,
    inputs: Inputs,
    flush: ArrayLike,
    hook: AfterUpdate | None,
) -> Call:
    plan, axes = state.plan, replicas.read(axis_name)
    names = list(plan.owned) if only is None else [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in plan.config.learners:
            raise ConfigError(f"There is no learner '{name}'. {suggest(name, plan.config.learners)}")
    included = tuple(name for name in plan.owned if name in names)
    if jnp.ndim(flush):
        raise ConfigError("`flush` must be one boolean.")
    ends = flush if isinstance(flush, bool) else jax.lax.pmax(jnp.asarray(flush, bool), axes)
    values = keywords.read_inputs(plan, inputs, axes, hook_reads="inputs" in hooks.keywords_of(hook))
    return Call(plan, arrays_of(state), included, axes, values, ends)


def _from_gradients(
    call: Call,
    view: Variables,
    grads: PyTree,
    state_updates: PyTree,
    axis_name: AxisName,
    weight: ArrayLike,
    extra: dict[str, Any],
    conjugate: bool,
) -> Gradients:
    """Passes what the caller has computed through the stages. The loss in `extra` becomes that of the whole update."""
    grads, written = read_grads(call.plan, grads, call.only), read_state_updates(call.plan, view.leaves, state_updates)
    replicas.refuse_shards(call.plan, view.leaves, call.state.step, grads, axis_name)
    replicas.refuse_summed_gradients(grads, call.axes)
    replicas.refuse_own_state_updates(call.plan, written, axis_name)
    compute = staged(call, backward.given(call, grads, written, weight, extra.get("value"), conjugate))
    found = compute(None, view.leaves, None, None, sublearner.stage_state(call))
    if found.loss is not None:
        extra["value"] = found.loss
    return found


def _apply(
    call: Call,
    view: Variables,
    found: Gradients,
    extra: dict[str, Any],
    after_update: AfterUpdate | None,
    as_optax: bool = False,
) -> tuple[composite.Outcome, Metrics]:
    keywords.check(call.plan, call.only, extra, may_be_chained=as_optax)
    if isinstance(extra.get("key"), jax.Array):  # replicas that drew other noise would drift apart
        extra = extra | {"key": replicas.first_key(extra["key"], call.axes)}
    static, traced = keywords.split(extra)
    if after_update and any(call.plan.config.learners[name].reuse_gradient for name in call.only):
        raise ConfigError("`after_update` moves the weights from the last search's point. Take `reuse_gradient` out.")
    hook = None if after_update is None else hooks.flatten(after_update, view)
    request = composite.Request(call.only, static, as_optax, hook)
    # RNG state lies outside the plan, and advances whatever the verdict.
    rngs = {key: value for key, value in found.state_updates.items() if key[0] == RNGS}
    found = found._replace(state_updates={key: x for key, x in found.state_updates.items() if key not in rngs})
    variables = view.leaves if hook else call.plan.moving(view.leaves)
    outcome, metrics = composite.update(call, request, variables, found, traced)
    return outcome._replace(leaves=outcome.leaves | rngs), metrics
