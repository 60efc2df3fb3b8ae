"""`CompositeLearner`: the pure core, offered on variables in whatever container they come."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import ArrayLike

from learners.config.load import ConfigLike, load_config
from learners.config.schema import Config
from learners.config.selector import Selection
from learners.core.gradients import backward, replicas, skip_source, staged
from learners.core.gradients.loss import Loss, as_loss, require_reductions
from learners.core.gradients.replicas import AxisName
from learners.core.plan import Flat, PyTree
from learners.core.update import copies, keywords, sublearner
from learners.core.update.metrics import Metrics
from learners.errors import ConfigError, listing, suggest
from learners.optax_compat import Transformation
from learners.reports.explain import Explanation, explain
from learners.variables import resetting, stepping
from learners.variables.binding import bind
from learners.variables.constants import OWN_RNGS, given_to
from learners.variables.containers import as_array, read_state_updates
from learners.variables.hooks import AfterUpdate
from learners.variables.learner_state import LearnerState, arrays_of, assemble, with_arrays
from learners.variables.stepping import Inputs, Names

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
        view, state = stepping.open_state(self._config, variables, state)
        call = stepping.make_call(state, only, axis_name, inputs, flush, after_update)
        value = extra.get("value")
        found = stepping.from_gradients(call, view, grads, state_updates, axis_name, weight, value, conjugate=True)
        if found.loss is not None:  # that of all replicas and accumulated calls
            extra["value"] = found.loss
        outcome, metrics = stepping.apply(call, view, found, extra, after_update)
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
        view, state = stepping.open_state(self._config, variables, state)
        replicas.require_name(axis_name)
        call = stepping.make_call(state, only, axis_name, inputs, flush, after_update)
        loss_fn = given_to(loss_fn, constants)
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
        outcome, metrics = stepping.apply(call, view, found, extra, after_update)
        taken = measured.keys() & metrics.keys()
        if taken:
            raise ConfigError(f"The learner already reports {listing(sorted(taken))}. Rename your own metric.")
        metrics |= measured | ({"aux": aux} if aux else {})
        return view.rebuild(outcome.leaves), with_arrays(state, outcome.state), metrics

    def eval_variables(self, variables: PyTree, state: LearnerState, *, average: str | None = None) -> PyTree:
        """The variables to evaluate: a named average, or else those that lookahead, schedule-free or SAM keep.

        Leaves that have no such version are the live ones. All keep their dtypes and shardings.
        """
        view, state = stepping.open_state(self._config, variables, state)
        if average is not None and average not in state.averages:
            raise ConfigError(
                f"{self._config.source}: there is no average '{average}'. {suggest(average, state.averages)}"
            )
        return view.rebuild(copies.to_evaluate(state.plan, average, state.plan.mutable(view.leaves), arrays_of(state)))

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
        view, state = stepping.open_state(self._config, variables, state)
        view, state = resetting.reset(view, state, names, select, weights_from)
        return state if weights_from is None else (view.rebuild({}), state)

    def adopt(self, variables: PyTree, source: Any, migrate: bool = False, *, step: int | None = None) -> LearnerState:
        """Takes over the optimizer state of a run that other code has trained. With several hosts, all call it.

        Args:
            variables: the run's live weights. The state is read straight into the shards that they call for.
            source: the path of a plain Orbax step, or a pytree in memory. It holds the state of a plain, chained or
                partitioned optax optimizer, or a learner's state under this or another config.
            migrate: accepts a state that does not fit the config. What still has a meaning is kept, the rest starts
                afresh, and the logger `learners` lists both.
            step: the number of updates made so far. It is needed only for an optax state that does not count them.

        Example:
            >>> import jax.numpy as jnp, learners, optax
            >>> tx, params = optax.adam(0.1), {"w": jnp.ones(2)}
            >>> _, opt_state = tx.update(params, tx.init(params))
            >>> adam = {"optimizer": {"name": "adam", "learning_rate": 0.1}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": adam}})
            >>> int(learner.adopt({"params": params}, opt_state).step)
            1
        """
        from learners.checkpoint.foreign import adoption  # it imports the libraries for storage, which take a while

        return adoption.adopt(self._config, variables, source, migrate, step)

    def as_optax(self, *, max_skips: int | None = 50) -> optax.GradientTransformationExtraArgs:
        """This learner as an optax transformation of `params`. Its state is a `LearnerState`.

        Args:
            max_skips: a trainer does not see skipped steps, so a run that cannot go on gets NaN updates, as it would
                from optax. That is from this many skips in a row for a value that is not finite, and at once if no
                update has ever been made. The state stays sound. With None, a skip always gives updates of 0.

        Example:
            >>> import jax.numpy as jnp, learners, optax
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> tx = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}}).as_optax()
            >>> params = {"w": jnp.ones(())}
            >>> updates, opt_state = tx.update({"w": jnp.ones(())}, tx.init(params), params)
            >>> float(optax.apply_updates(params, updates)["w"])
            0.75
        """
        transformation = Transformation(self._config, max_skips)
        return optax.GradientTransformationExtraArgs(transformation.init, transformation.update)  # type: ignore[arg-type]

    def explain(self, variables: PyTree) -> Explanation:
        """Says what this config does to these variables. Print it, show it in a notebook, or call `to_dict`."""
        return explain(bind(self._config, variables).plan)

    def explain_skip(self, metrics: Mapping[str, Any]) -> str:
        """A sentence on why the step with these metrics was skipped: the reason, the learner and the leaves.

        It names up to three leaves or layers, and counts the others. Call it in the process that took the step.
        """
        return skip_source.sentence(metrics)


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
