"""`CompositeLearner`: the pure core, offered on variables in whatever container they come."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import optax

from learners.config.load import ConfigLike, load_config
from learners.config.schema import Config
from learners.core import blueprint, composite, gradients
from learners.core.gradients import Evidence, Loss
from learners.core.plan import RNGS, Flat, Plan
from learners.core.state import LearnerState
from learners.errors import ConfigError, listing, nearest, suggest
from learners.reports.explain import Explanation, explain
from learners.variables import optax as optax_adapter
from learners.variables.binding import Binding, bind, find_shardings, replan
from learners.variables.containers import Variables, as_array, read_grads, read_state_updates

Metrics = dict[str, jax.Array]
Names = str | Iterable[str]
LossFunction = Callable[[Any, Any, Any], Loss | jax.Array]


class CompositeLearner:
    """Splits variables between optimizers by a config's rules, and updates them all or not at all.

    A learner holds nothing but its config. Its methods are pure, and work under `jit`, `vmap` and `scan`.

    >>> import jax.numpy as jnp
    >>> learner = CompositeLearner({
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
        return self._config

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompositeLearner) and self._config == other._config

    def __hash__(self) -> int:
        return hash(self._config)

    def __repr__(self) -> str:
        return f"CompositeLearner({self._config.source}: {listing(self._config.learners)})"

    def init(self, variables: Any, *, shardings: Any = None) -> LearnerState:
        """Creates the state, each array directly in its shards. Abstract variables give an abstract state.

        Args:
            variables: `{collection: pytree}`, or an `nnx.State`.
            shardings: the variables' shardings, for a traced call on an Auto mesh, which cannot see them.
        """
        pair = isinstance(shardings, tuple) and len(shardings) == 2
        return bind(self._config, variables, shardings[0] if pair else shardings).init()

    def shardings(self, variables: Any) -> tuple[Any, LearnerState]:
        """The shardings of the variables and of their state, as pytrees for `out_shardings` or `device_put`."""
        binding = bind(self._config, variables)
        of_state = blueprint.of(binding.plan).assemble([entry.sharding for entry in binding.abstract_entries()])
        return binding.variables.rebuild(binding.variable_shardings()), of_state

    def update(
        self,
        variables: Any,
        state: LearnerState,
        grads: Any,
        *,
        state_updates: Any = None,
        only: Names | None = None,
        **extra: Any,
    ) -> tuple[Any, LearnerState, Metrics]:
        """Makes one update from your gradients, and returns the new variables, the new state and the metrics.

        Args:
            grads: shaped like `variables["params"]`. Leaves that do not train in this call may be None or absent.
            state_updates: new values for a part of the variables, such as batch statistics.
            only: the learner, or learners, to include. The others stand still, clocks and all.
            **extra: for optimizers that take more than gradients, such as `value=loss`.
        """
        view, state = self._open(variables, state)
        plan, names = state.plan, _included(state.plan, only)
        if kfac := [name for name in names if self._config.learners[name].kfac]:
            raise ConfigError(
                f"{self._config.source}: learners.{kfac[0]}.kfac: K-FAC needs the inputs of layers such as "
                f"{plan.owned[kfac[0]][-1].path}, and gradients alone do not hold them. Call `step` or `train_step`."
            )
        evidence = Evidence(read_grads(plan, grads, names), read_state_updates(plan, view.leaves, state_updates), {})
        return _apply(view, state, evidence, names, extra)

    def step(
        self,
        loss_fn: LossFunction,
        variables: Any,
        state: LearnerState,
        batch: Any = None,
        *,
        key: jax.Array | None = None,
        only: Names | None = None,
        **extra: Any,
    ) -> tuple[Any, LearnerState, Metrics]:
        """Differentiates `loss_fn(variables, batch, key)` by the leaves that train, and makes one update.

        `loss_fn` returns a scalar or a `Loss`. Its key differs for each call and microbatch, so the same `key`
        can serve a whole run. The other arguments and the results are those of `update`.
        """
        view, state = self._open(variables, state)
        plan, names = state.plan, _included(state.plan, only)

        def flat_loss(leaves: Flat, batch: Any, key: Any) -> Loss:
            loss = gradients.as_loss(loss_fn(view.rebuild(leaves), batch, key))
            writes = read_state_updates(plan, leaves, loss.state_updates)
            return dataclasses.replace(loss, state_updates=writes)

        leaves = {key: as_array(value) for key, value in view.leaves.items()}
        evidence, measured = gradients.measure(plan, flat_loss, leaves, state, batch, key, names)
        variables, state, metrics = _apply(view, state, evidence, names, {"value": measured["loss"], **extra})
        if taken := measured.keys() & metrics.keys():
            raise ConfigError(f"The learner already reports {listing(sorted(taken))}. Rename your own metric.")
        return variables, state, metrics | measured

    def eval_variables(self, variables: Any, state: LearnerState, *, average: str | None = None) -> Any:
        """The variables to evaluate: a named average, or else lookahead's slow and schedule-free's weights.

        Leaves that have no such version are the live ones. All keep their dtypes and shardings.
        """
        view, state = self._open(variables, state)
        if average is not None and average not in state.averages:
            raise ConfigError(
                f"{self._config.source}: there is no average '{average}'. {suggest(average, state.averages)}"
            )
        return view.rebuild(composite.evaluation_weights(state.plan, average, state.plan.moving(view.leaves), state))

    def reset(self, variables: Any, state: LearnerState, learner: Names) -> LearnerState:
        """Starts the state of a learner afresh from these variables. Its clock, and so its schedules, run on."""
        view, state = self._open(variables, state)
        names, drawing = _included(state.plan, learner), blueprint.of(state.plan)
        wanted = tuple(
            index
            for index, (slot, *_) in enumerate(drawing.entries)
            if slot.kind != "average" and slot.owner in names and (slot.kind, slot.name) != ("clock", "clock")
        )
        mesh = find_shardings(view)[0] if state.plan.layout else None
        fresh = dict(zip(wanted, Binding(view, state.plan, mesh).fresh(wanted), strict=True))
        arrays, structure = jax.tree.flatten(state)
        result: LearnerState = jax.tree.unflatten(structure, [fresh.get(i, old) for i, old in enumerate(arrays)])
        return result

    def adopt(self, variables: Any, opt_state: optax.OptState, *, step: int | None = None) -> LearnerState:
        """Takes over the state of a plain, chained or partitioned optax optimizer that this config mirrors.

        `step` is the number of updates made so far, and is needed only if the optax state does not count them.
        """
        return optax_adapter.adopt(bind(self._config, variables), opt_state, step)

    def as_optax(self) -> optax.GradientTransformationExtraArgs:
        """This learner as an optax transformation of `params`. Its state is a `LearnerState`."""
        optax_adapter.refuse_what_deltas_cannot_express(self._config)

        def update(grads: Any, state: Any, params: Any = None, *, only: Names | None = None, **extra: Any) -> Any:
            if params is None:
                raise ConfigError("This transformation needs the parameters: call `tx.update(grads, state, params)`.")
            view, state = self._open({"params": params}, state)
            names = _included(state.plan, only)
            outcome, _ = _run(view, state, Evidence(read_grads(state.plan, grads, names), {}, {}), names, extra, True)
            return view.rebuild(optax_adapter.complete(view.leaves, outcome.deltas))["params"], outcome.state

        return optax.GradientTransformationExtraArgs(lambda params: self.init({"params": params}), update)  # type: ignore[arg-type]

    def explain(self, variables: Any) -> Explanation:
        """Says what this config does to these variables. Print it, show it in a notebook, or call `to_dict`."""
        return explain(bind(self._config, variables).plan)

    def _open(self, variables: Any, state: LearnerState) -> tuple[Variables, LearnerState]:
        if not isinstance(state, LearnerState):
            raise TypeError(f"Expected the state that `init` returned, got a {type(state).__name__}.")
        view = Variables(variables)
        view.check(state.plan)
        if state.plan.config != self._config:  # hyperparameters come from this learner, whoever made the state
            state = blueprint.of(replan(self._config, state.plan)).assemble(jax.tree.leaves(state))
        return view, state


def _included(plan: Plan, only: Names | None) -> tuple[str, ...]:
    names = plan.config.learners if only is None else [only] if isinstance(only, str) else list(only)
    if unknown := [name for name in names if name not in plan.config.learners]:
        raise ConfigError(f"There is no learner '{unknown[0]}'. {suggest(unknown[0], plan.config.learners)}")
    return tuple(name for name in plan.owned if name in names)


def _apply(
    view: Variables, state: LearnerState, evidence: Evidence, only: tuple[str, ...], extra: dict[str, Any]
) -> tuple[Any, LearnerState, Metrics]:
    rngs = {key: value for key, value in evidence.writes.items() if key[0] == RNGS}
    writes = {key: value for key, value in evidence.writes.items() if key[0] != RNGS}
    outcome, metrics = _run(view, state, evidence._replace(writes=writes), only, extra, deltas=False)
    return view.rebuild(outcome.leaves | rngs), outcome.state, metrics


def _run(
    view: Variables, state: LearnerState, evidence: Evidence, only: tuple[str, ...], extra: dict[str, Any], deltas: bool
) -> tuple[composite.Outcome, Metrics]:
    plan = state.plan
    for keyword in extra:  # optax ignores keywords that it does not know, which would hide a typo
        if any(keyword == collection for collection, _ in view.leaves):
            raise TypeError(f"Unexpected keyword '{keyword}'. Pass it as state_updates={{'{keyword}': ...}}.")
        if meant := nearest(keyword, ("state_updates", "only", "key"), cutoff=0.85):
            raise TypeError(
                f"Unexpected keyword '{keyword}'. " + (f"Did you mean '{meant}'?" if meant != keyword else "")
            )
    for name in only:
        needy = [stage.name for stage in plan.config.learners[name].optimizer.stages if stage.needs_value]
        if needy and extra.get("value") is None:
            raise ConfigError(f"{needy[0]} (learner '{name}') needs the loss. Pass `value=loss`, or call `step`.")
    static = {k: x for k, x in extra.items() if any(callable(y) or isinstance(y, str) for y in jax.tree.leaves(x))}
    arrays = {keyword: value for keyword, value in extra.items() if keyword not in static}
    call = composite.Call(only, tuple(static.items()), deltas)
    outcome, metrics = composite.update(plan, call, plan.moving(view.leaves), state, evidence, arrays)
    return outcome._replace(state=outcome.state.replace(plan=plan)), metrics
