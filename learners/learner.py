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
from learners.core.gradients import backward, replica_checks, skip_source
from learners.core.gradients.loss import Loss, Reported, as_loss, require_reductions
from learners.core.gradients.replicas import AxisName
from learners.core.gradients.stage import Objective
from learners.core.plan import Flat, PyTree
from learners.core.step import Call
from learners.core.update import copies, extra_args
from learners.core.update.metrics import Metrics
from learners.errors import ConfigError, listing, suggest
from learners.optax_compat import Transformation
from learners.reports.explain import Explanation, explain
from learners.variables import resetting, stepping
from learners.variables.binding import bind
from learners.variables.constants import NNX_RNGS_FIX, with_constants
from learners.variables.containers import Variables, as_array, read_state_updates
from learners.variables.hooks import AfterUpdate
from learners.variables.learner_state import LearnerState, arrays_of, assemble, with_arrays
from learners.variables.stepping import Inputs, Names

LossFunction = Callable[..., Loss | jax.Array]

_FOR_OPTIMIZERS = 2**31
"""It is folded into the optimizers' keys. No step has this number, so they differ from all keys of the loss."""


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

        Example:
            >>> import jax.numpy as jnp, learners
            >>> learner = learners.CompositeLearner("diffusion")
            >>> variables = {"params": {"w": jnp.ones(2)}}
            >>> state = learner.init(variables)
            >>> int(state.step), list(state.averages)
            (0, ['ema'])
        """
        return bind(self._config, variables, shardings).init()

    def shardings(self, variables: PyTree) -> tuple[PyTree, LearnerState]:
        """Returns the shardings of the variables and of their state, as pytrees for `out_shardings` or `device_put`.

        Args:
            variables: sharded arrays, or abstract ones that carry their shardings.

        Example:
            >>> import jax, jax.numpy as jnp, learners
            >>> mesh = jax.make_mesh((1,), ("model",))
            >>> variables = {"params": {"w": jax.device_put(jnp.ones(2), jax.NamedSharding(mesh, jax.P("model")))}}
            >>> of_variables, of_state = learners.CompositeLearner("diffusion").shardings(variables)
            >>> tuple(of_state.averages["ema"].copies["params"]["w"].spec)
            ('model',)
        """
        binding = bind(self._config, variables)
        of_variables = binding.variables.rebuild(binding.variable_shardings())
        of_state = assemble(binding.plan, [entry.sharding for entry in binding.abstract_entries()])
        return of_variables, of_state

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
            variables: `{collection: pytree}`, or an `nnx.State`.
            state: what `init`, or the call before, has returned.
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

        Example:
            >>> import jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> variables = {"params": {"w": jnp.ones(())}}
            >>> variables, state, metrics = learner.update(variables, learner.init(variables), {"w": jnp.array(2.0)})
            >>> float(variables["params"]["w"]), float(metrics["grad_norm"])
            (0.5, 2.0)
        """
        view, state = stepping.open_state(self._config, variables, state)
        step = stepping.make_step(state, only, axis_name, inputs, flush, after_update)
        value = extra.get("value")
        gradients = stepping.from_gradients(step, view, grads, state_updates, axis_name, weight, value, conjugate=True)
        if gradients.loss is not None:  # it is now that of all replicas and accumulated calls
            extra["value"] = gradients.loss
        outcome, metrics = stepping.apply(step, view, gradients, extra, after_update)
        return view.rebuild(outcome.variables), with_arrays(state, outcome.state), metrics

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

        Args:
            loss_fn: `loss_fn(variables, batch, key)` returns a scalar or a `Loss`.
            variables: `{collection: pytree}`, or an `nnx.State`.
            state: what `init`, or the call before, has returned.
            batch: any pytree. With `microbatches`, the first axis of each array is split.
            key: a PRNG key. The loss gets a different one for each call, microbatch and replica, so the same `key` can
                serve a whole run. Without it, the loss gets None. An optimizer that reads `key=` gets one too.
            only: the learner, or learners, to include. The others stand still, clocks and all.
            axis_name: the axis, or axes, of `pmap`, `shard_map` or `vmap` along which replicas share a batch. They
                all make the update of their mean. `()` says that there is nothing to average.
            inputs: values for the config's `inputs`, which may be traced. One that is left out has its default.
            after_update: `after_update(variables, aux)` gets the results of an accepted update, ahead of the averages,
                and returns state updates. `aux` is that of the `Loss`. A hook that takes the
                keywords `step` or `inputs` gets the count of earlier updates, or the inputs' values.
            constants: any pytree or NNX module. The loss gets it as the keyword `constants`, whole in every
                microbatch, and with no gradient.
            flush: under `accumulate`, ends the group with this call. It may be traced.
            **extra: for registered optimizers that take further keywords. `value=` is the loss, unless you pass it.

        Returns:
            The new variables, the new state, and a dict of metrics that includes `loss`.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> variables = {"params": {"w": jnp.ones(())}}
            >>> def loss_fn(variables, target, key):
            ...     return (variables["params"]["w"] - target) ** 2
            >>> variables, state, metrics = learner.step(loss_fn, variables, learner.init(variables), 3.0)
            >>> float(variables["params"]["w"]), float(metrics["loss"])
            (2.0, 4.0)
        """
        view, state = stepping.open_state(self._config, variables, state)
        replica_checks.require_name(axis_name)
        step = stepping.make_step(state, only, axis_name, inputs, flush, after_update)
        objective = _as_objective(with_constants(loss_fn, constants), step.call, view, isinstance(variables, nnx.State))
        flat_variables = {leaf_key: as_array(value) for leaf_key, value in view.leaves.items()}
        loss_rng = None if key is None else jax.random.fold_in(key, step.state.step)

        backward_pass = functools.partial(backward.backward, step)
        gradients = stepping.run_stages(step, backward_pass, objective, flat_variables, batch, loss_rng)
        replica_checks.refuse_shards(step.plan, flat_variables, step.state.step, gradients.grads, axis_name)

        extra = {"value": gradients.loss, **extra}
        if key is not None and extra_args.is_read(step.plan, "key", extra | {"key": key}):
            extra["key"] = jax.random.fold_in(jax.random.fold_in(key, _FOR_OPTIMIZERS), step.state.step)
        outcome, metrics = stepping.apply(step, view, gradients, extra, after_update)
        metrics = _with_reported(metrics, gradients.reported)
        return view.rebuild(outcome.variables), with_arrays(state, outcome.state), metrics

    def eval_variables(self, variables: PyTree, state: LearnerState, *, average: str | None = None) -> PyTree:
        """Returns the variables to evaluate: an average, or else those that lookahead, schedule-free or SAM keep.

        Leaves that have no such version are the live ones. All keep their dtypes and shardings.

        Args:
            variables: the live variables.
            state: the state that belongs to them.
            average: the name of one of the config's `averages`.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 1.0}}
            >>> config = {"rules": [{"learner": "a"}], "learners": {"a": sgd}, "averages": {"ema": {"decay": 0.75}}}
            >>> learner, variables = learners.CompositeLearner(config), {"params": {"w": jnp.ones(())}}
            >>> variables, state, _ = learner.update(variables, learner.init(variables), {"w": jnp.ones(())})
            >>> float(learner.eval_variables(variables, state, average="ema")["params"]["w"])
            0.75
        """
        view, state = stepping.open_state(self._config, variables, state)
        if average is not None and average not in state.averages:
            raise ConfigError(
                f"{self._config.source}: there is no average '{average}'. {suggest(average, state.averages)}"
            )
        mutable = state.plan.mutable(view.leaves)
        return view.rebuild(copies.to_evaluate(state.plan, average, mutable, arrays_of(state)))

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
            variables: the live variables.
            state: the state that belongs to them.
            learner: the name of a learner or of an average, or several, or `()`.
            select: a regex, or a selector's keys, for the leaves to reset. Under an optimizer that counts steps they
                get a count of their own, which changes the state's structure the first time.
            weights_from: an average, which is first copied into the live weights.

        Returns:
            The new state. With `weights_from`, the new variables and the new state.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> learner = learners.CompositeLearner("diffusion")
            >>> variables = {"params": {"w": jnp.ones(2)}}
            >>> _, state, _ = learner.update(variables, learner.init(variables), {"w": jnp.ones(2)})
            >>> others = {"params": {"w": jnp.zeros(2)}}
            >>> state = learner.reset(others, state, "ema")
            >>> learner.eval_variables(others, state, average="ema")["params"]["w"].tolist()
            [0.0, 0.0]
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
        """Returns this learner as an optax transformation of `params`. Its state is a `LearnerState`.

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
        """Says what this config does to these variables. Print it, show it in a notebook, or call `to_dict`.

        Args:
            variables: `{collection: pytree}`, or an `nnx.State`. Abstract ones will do.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> variables = {"params": {"w": jnp.ones(())}}
            >>> "sgd" in str(learner.explain(variables))
            True
        """
        return explain(bind(self._config, variables).plan)

    def explain_skip(self, metrics: Mapping[str, Any]) -> str:
        """Says in a sentence why the step with these metrics was skipped: the reason, the learner and the leaves.

        It names up to three leaves or layers, and counts the others. Call it in the process that took the step.

        Args:
            metrics: those that one call of `update` or `step` has returned.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
            >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
            >>> variables = {"params": {"w": jnp.ones(())}}
            >>> _, _, metrics = learner.update(variables, learner.init(variables), {"w": jnp.array(jnp.nan)})
            >>> learner.explain_skip(metrics)
            "The gradient is not finite, or its norm overflows, in w of learner 'a'."
        """
        return skip_source.sentence(metrics)


def _as_objective(loss_fn: LossFunction, call: Call, view: Variables, is_nnx: bool) -> Objective:
    """Turns the user's loss function into one of flat variables, whose state updates are flat too."""

    def objective(leaves: Flat, batch: PyTree, rng: jax.Array | None) -> tuple[jax.Array, Loss]:
        with _explaining_errors(is_nnx, has_key=rng is not None):
            loss = as_loss(loss_fn(view.rebuild(leaves), batch, rng))
        if call.splits_the_batch:
            require_reductions(loss)
        state_updates = read_state_updates(call.plan, leaves, loss.state_updates)
        return jnp.asarray(loss.value), dataclasses.replace(loss, state_updates=state_updates)

    return objective


def _with_reported(metrics: Metrics, reported: Reported) -> Metrics:
    """Adds the loss function's metrics and `aux` to the learner's metrics."""
    clashes = reported.metrics.keys() & metrics.keys()
    if clashes:
        raise ConfigError(f"The learner already reports {listing(sorted(clashes))}. Rename your own metric.")
    metrics = metrics | reported.metrics
    if reported.aux:
        metrics["aux"] = reported.aux
    return metrics


@contextlib.contextmanager
def _explaining_errors(is_nnx: bool, has_key: bool) -> Iterator[None]:
    """Adds a note on how the loss function is called to an error in it, which Python, Flax and JAX cannot know."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TypeError) and "positional argument" in str(error):
            error.add_note("A loss is `loss_fn(variables, batch, key)`, or for an Optimizer `loss_fn(model, batch)`.")
        elif is_nnx and "Cannot mutate RngCount" in str(error):
            error.add_note(NNX_RNGS_FIX)
        elif not (is_nnx or has_key) and re.search(r"(?i)\bp?rng", str(error)):
            error.add_note("The loss function's key is None. Pass `key=` to `step` or `train_step`.")
        raise
