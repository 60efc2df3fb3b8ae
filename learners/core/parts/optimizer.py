"""The optax chain as a part: it turns gradients into changes."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import SequenceKey

from learners.config import registry
from learners.config.calls import Chain, Clock, TransformSpec, default_clock, value_at
from learners.config.schema import Config, Learner
from learners.config.selector import Selector
from learners.core.arrays import trees
from learners.core.arrays.numerics import upcast_dtype
from learners.core.jaxprs import analysis
from learners.core.parts import line_search, matrices
from learners.core.parts.base import Formula, Metric, Part, Update
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan, PyTree, misses
from learners.core.state import Slot
from learners.errors import ConfigError
from learners.optimizers import corrected, state_dtypes, traits
from learners.optimizers.traits import Role

ChainState = tuple[optax.OptState, ...]
"""One state for each link, with `optax.MaskedNode` at the leaves of other learners."""


class Optimizer(Part):
    name = "optimizer"
    stays_finite = True  # as far as the part goes: the verdict judges each link by its traits and arguments

    def __init__(self, plan: Plan, learner: str) -> None:
        super().__init__(plan, learner)
        links = list(self.options.optimizer.walk())
        self.leaf_by_leaf = all(link.leaf_by_leaf for link in links)
        self.elementwise = all(x.traits.elementwise for x in links) and not state_dtypes.has_codes(
            self.options.state_dtype
        )
        self.fuses_selects = all(link.traits.fuses_selects for link in links)
        self.starts_at_zero = not any(link.is_registered or link.traits.seeds_moments for link in links)

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return True

    def problems(self) -> Iterator[str]:
        where = f"learners.{self.learner}.optimizer"
        for link in self.options.optimizer.walk():
            for selector in link.selectors():
                if not selector.optional and self.plan.masks[selector].isdisjoint(leaf.path for leaf in self.leaves):
                    cause = misses(selector, self.leaves, "leaf of this learner")
                    yield f"{where}: a selector of {link.name}: {cause}"
            if link.traits.wants_matrices and link.built_in:
                yield from (f"{where}.{cause}" for cause in matrices.split_problems(self.plan, link, self.leaves))
        # A built-in one says so as it reads its leaves. A nested one may get only some of them.
        for link in self.options.optimizer.links:
            vector = next((leaf for leaf in self.leaves if len(leaf.layer_shape) < 2), None)
            if vector and link.traits.wants_matrices and not link.built_in:
                yield f"{where}: {link.name} cannot read {vector.path} as matrices. {matrices.VECTOR_FIX}"
        for leaf in [leaf for leaf in self.leaves if leaf.is_complex][:1]:
            for what, fix in self._real_only():
                name = leaf.path or "the parameter"
                yield f"learners.{self.learner}: {what} cannot take complex numbers, and {name} is {leaf.dtype}. {fix}"
        undeclared = [link.name for link in self.options.optimizer.walk() if link.traits.tracks_weights is None]
        constrained = any(leaf.fits(each.selector) for each in self.plan.config.constraints for leaf in self.leaves)
        scaled = any(leaf.scales for leaf in self.leaves)
        moved = self.options.lookahead or self.options.independent_decay or constrained or scaled
        if undeclared and moved and any(self._starts_from_weights):
            yield (
                f"{where}: {undeclared[0]} keeps a copy of the weights. If it steers by that, "
                "`lookahead`, `lr_scales`, `independent_decay` and `constraints` break it. Say whether it does: "
                "`register(..., tracks_weights=...)`."
            )

    def _real_only(self) -> Iterator[tuple[str, str]]:
        """What cannot take complex numbers, each with its fix."""
        or_split = "or put the optimizer inside `split_real_and_imaginary`."

        def within(links: Iterable[TransformSpec]) -> Iterator[tuple[str, str]]:
            for link in links:
                if link.traits.is_real:
                    yield link.name, f"Give it another learner, such as `adam`, {or_split}"
                elif link.names_a_state_type():
                    yield f"{link.name}, with a type for its state,", f"Leave the type out, {or_split}"
                elif link.name != "split_real_and_imaginary":
                    yield from within(link.nested())

        yield from within(self.options.optimizer.links)
        for key in ("state_dtype", "kfac"):
            if getattr(self.options, key):
                yield f"`{key}`", "Give it a learner without that key."

    def selectors(self) -> list[Selector]:
        return self.options.optimizer.selectors()

    @functools.cached_property
    def _starts_from_weights(self) -> list[bool]:
        """For each array of the state, whether its first value depends on the weights."""
        return analysis.depends_on_arguments(self.init, abstract_weights(self.plan, self.learner))

    @functools.cached_property
    def reads_weights(self) -> bool:  # type: ignore[override]
        def update(weights: Flat) -> PyTree:
            tx = build_chain(self.plan, self.learner, default_clock(self.plan.config.inputs), {"value": jnp.ones(())})
            zeros = trees.masked(self.plan, {key: jnp.zeros(x.shape, x.dtype) for key, x in weights.items()})
            return tx.update(zeros, tx.init(zeros), trees.masked(self.plan, weights))

        try:
            is_dependent = analysis.depends_on_arguments(update, abstract_weights(self.plan, self.learner))
        except TypeError:  # a registered optimizer needs a keyword of its own, so there is no telling
            return True
        return any(is_dependent) or any(self._starts_from_weights)

    def init(self, weights: Flat) -> PyTree:
        tx = build_chain(self.plan, self.learner, default_clock(self.plan.config.inputs), {})
        links = list(self.options.optimizer.walk())
        if self.plan.cohorts or not all(x.built_in and x.traits.elementwise and x.traits.stays_finite for x in links):
            return tx.init(trees.masked(self.plan, weights))
        # The state of these follows from shapes alone. Tracing it for thousands of leaves would take seconds.
        masks = [self.plan.masks[selector] for selector in self.selectors()]
        kinds = {x.key: (jax.typeof(weights[x.key]), x.layer_axis, *(x.path in m for m in masks)) for x in self.leaves}
        return trees.init_by_kind(self.plan, tx, weights, kinds)

    def describe(self, state: ChainState) -> Iterator[tuple[Slot, Role | None]]:
        for index, (slot, role) in enumerate(self._describe_chain(state)):
            # What starts from the weights is no moment, whatever else it is.
            yield slot, "other" if role is None and slot.leaf and self._starts_from_weights[index] else role

    def _describe_chain(self, state: ChainState) -> Iterator[tuple[Slot, Role | None]]:
        optimizer = self.options.optimizer
        for index, (link, algorithm) in enumerate(zip(optimizer.links, algorithms(optimizer), strict=True)):
            if any((each.learner, each.link) == (self.learner, index) for each in self.plan.cohorts):
                cohorts = sorted(state[index].inner_states.items())  # type: ignore[union-attr]
            else:
                cohorts = [("0", state[index])]
            for cohort, own in cohorts:
                for name, leaf, role in self._describe_link(link, own):
                    yield Slot(self.name, self.learner, name, leaf and leaf.key, algorithm, int(cohort)), role

    def _describe_link(
        self, link: TransformSpec, state: optax.OptState
    ) -> Iterator[tuple[str, LeafSpec | None, Role | None]]:
        declared = {field: role for each in link.walk() for field, role in each.traits.roles}
        field_names = FieldNames()
        for (path, _), role in zip(jax.tree.leaves_with_path(state), traits.of_optax_state(state), strict=True):
            before, leaf, after = trees.locate(self.plan, path)
            # Positions in a chain and the wrappers of masks are optax's layout, and change with hyperparameters.
            fields = trees.names(tuple(key for key in before if not isinstance(key, SequenceKey)))
            name = field_names.name(before, [field for field in fields if field != "inner_state"], trees.names(after))
            for field in (*fields, *trees.names(after)):
                role = declared.get(field, role)
            yield name, leaf, role

    def what_is_not_elementwise(self) -> str:
        names = (link.name for link in self.options.optimizer.walk() if not link.traits.elementwise)
        return next(names, f"`state_dtype: {self.options.state_dtype}`")

    def restrict(self, state: ChainState, keys: Collection[LeafKey]) -> PyTree:
        return trees.restrict(self.plan, state, keys)

    def apply(self, state: ChainState, update: Update) -> tuple[PyTree, Update]:
        self._refuse_coarse_moments()
        # Leaves without elements are kept from optax, where a mean over them is NaN and a maximum an error.
        plan, step = self.plan, update.step
        weights = {key: weight for key, weight in update.params.items() if weight.size}
        if not weights:
            return state, update
        whole = len(weights) == len(update.params)
        lend = functools.partial(line_search.extra_args, plan, self.learner, step)
        tx = build_chain(plan, self.learner, update.clock, step.extra_args, lend)
        grads = trees.masked(plan, {key: update.updates[key] for key in weights})
        changes, new = tx.update(grads, state if whole else self.restrict(state, weights), trees.masked(plan, weights))
        flat = trees.unmasked(changes, (plan.by_key[key] for key in weights))
        # One of optax's gives a scalar an update of shape (1,).
        update = update.with_updates({key: jnp.reshape(x, weights[key].shape) for key, x in flat.items()})
        return new if whole else trees.merge(state, [new]), update

    def _refuse_coarse_moments(self) -> None:
        """Not at `init`, since a state that was stored under this config must still open."""
        state_dtype = self.options.state_dtype
        for link in self.options.optimizer.walk():
            if state_dtype in link.traits.unbounded_in:
                raise ConfigError(
                    f"{self.plan.config.source}: learners.{self.learner}.state_dtype: with moments in {state_dtype}, "
                    f"{link.name} takes steps of many times its rate. Use bfloat16, and resume with `migrate=True`."
                )

    def metrics(self) -> dict[str, Metric]:
        rate = self.options.optimizer.rate
        if rate is None:
            return {}

        def is_plateau(node: object) -> bool:
            return isinstance(node, optax.contrib.ReduceLROnPlateauState)

        def learning_rate(state: ChainState, clock: Clock) -> jax.Array:
            cuts = (node.scale for node in jax.tree.leaves(state, is_leaf=is_plateau) if is_plateau(node))
            return jnp.asarray(value_at(rate, clock) * math.prod(cuts), self.plan.real)

        return {"learning_rate": learning_rate}

    @staticmethod
    def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
        # By the names of fields and not of optimizers, so that a registered wrapper is seen through.
        formulas, known = {}, set(slots)
        declared = {
            (algorithm, traits.evaluation_weights)
            for algorithm in {slot.algorithm for slot in slots}
            for traits in registry.traits_of_algorithm(algorithm)
        }
        for slot in slots:
            if slot.leaf is None:
                continue
            field = slot.name.rpartition(".")[2].partition("#")[0]
            b1, phase = _beside(slot, field, "b1"), _beside(slot, field, "steps_since_sync")
            if field == "z" and b1 in known:
                formulas[slot.leaf] = Formula((slot, b1), _schedule_free_weights)
            elif field == "cache" and phase in known:
                formulas[slot.leaf] = Formula((slot, phase), _sam_iterate, is_iterate=True)
            elif (slot.algorithm, field) in declared:
                formulas[slot.leaf] = Formula((slot,))
        return formulas


class FieldNames:
    """Names the arrays of one link's state, as checkpoints know them. A field that occurs again is numbered."""

    def __init__(self) -> None:
        self._places: dict[str, list[object]] = defaultdict(list)

    def name(self, place: object, fields: Sequence[str], after: Sequence[str]) -> str:
        """`place` tells two fields of one name apart. `after` holds any keys below the leaf's path."""
        name = ".".join(fields) or "state"
        if place not in self._places[name]:
            self._places[name].append(place)
        return ".".join((_numbered(name, self._places[name].index(place) + 1), *after))


def algorithms(optimizer: Chain) -> list[str]:
    """The identity of each link of a chain in a checkpoint. A repeated one is numbered."""
    seen: Counter[str] = Counter()
    names = []
    for link in optimizer.links:
        seen[link.algorithm] += 1
        names.append(_numbered(link.algorithm, seen[link.algorithm]))
    return names


def _numbered(name: str, occurrence: int) -> str:
    return name if occurrence == 1 else f"{name}#{occurrence}"


def _beside(slot: Slot, field: str, other: str) -> Slot:
    """The slot of a scalar in the same state tuple as this field."""
    before, _, number = slot.name.rpartition(field)
    return slot._replace(name=before + other + number, leaf=None)


def _schedule_free_weights(live: jax.Array, z: jax.Array, b1: jax.Array) -> jax.Array:
    """The weights to evaluate, x, from those that gradients are taken at: live = b1 x + (1 - b1) z."""
    return (live - (1 - b1) * z) / b1


def _sam_iterate(live: jax.Array, cache: jax.Array, steps_since_sync: jax.Array) -> jax.Array:
    """Between two syncs, SAM's live weights are the perturbed point, and its cache holds the true one."""
    return jnp.where(steps_since_sync == 0, live, cache)


Lend = Callable[[Plan, PyTree], Mapping[str, Any]]


def build_chain(
    plan: Plan, learner: str, clock: Clock, keywords: Mapping[str, Any], lend: Lend | None = None
) -> optax.GradientTransformation:
    """`keywords` are the caller's further ones, such as `value`. `lend` gives those of a line search."""
    cohorts = {each.link: each.groups for each in plan.cohorts if each.learner == learner}
    options = plan.config.learners[learner]

    def made(link: TransformSpec, plan: Plan) -> optax.GradientTransformation:
        def bind(each: TransformSpec) -> dict[str, Any]:
            return _bind(plan, each)

        def bind_wide(
            each: TransformSpec,
        ) -> dict[str, Any]:  # optax would round to the nearest before we see the result
            return bind(each) | dict.fromkeys(each.narrowing_arguments(), jnp.float32)

        tx = link.build(clock, bind_wide)
        update = _searching(tx, plan, lend) if link.searches else _with_keywords(tx, link, keywords)
        if state_dtypes.is_coarse(options.state_dtype):
            update = _bounded(update, link, clock)
        return optax.GradientTransformation(lambda params: link.build(clock, bind).init(params), update)

    links = []
    for index, link in enumerate(options.optimizer.links):
        tx = trees.layerwise(plan, learner, link, functools.partial(made, link))
        links.append(_by_cohort(plan, tx, cohorts[index]) if index in cohorts else tx)
    return optax.chain(*links)


def _bounded(update: corrected.Update, link: TransformSpec, clock: Clock) -> corrected.Update:
    """Keeps the rounding errors of coarse moments from making huge steps, where the optimizer has a bound."""
    if link.traits.has_adam_moments:
        b1, b2 = link.argument("betas") or (link.argument("b1"), link.argument("b2"))
        return corrected.within_adam_bound(update, value_at(b1, clock), value_at(b2, clock))
    if link.traits.family == "adamax":
        return corrected.within_adamax_bound(update, value_at(link.argument("b1"), clock))
    return update


def _bind(plan: Plan, link: TransformSpec) -> dict[str, Any]:
    """The arguments that depend on the model."""

    def mask(picked: frozenset[str]) -> Callable[[PyTree], PyTree]:
        return lambda tree: jax.tree.map_with_path(lambda path, _: trees.leaf_at(plan, path).path in picked, tree)

    bound: dict[str, Any] = {name: mask(plan.masks[selector]) for name, selector in link.masks().items()}
    if link.traits.wants_matrices and link.built_in:
        bound["_view"] = functools.partial(matrices.view_at, plan, link)
    return bound


def _with_keywords(
    tx: optax.GradientTransformation, link: TransformSpec, keywords: Mapping[str, Any]
) -> Callable[..., tuple[PyTree, PyTree]]:
    key = keywords.get("key")
    if link.built_in:  # some of optax's reject keywords that they have no use for
        needs_loss = any(each.traits.needs_loss for each in link.walk())
        keywords = {name: value for name, value in keywords.items() if name == "value" and needs_loss}
    open_to_keywords = optax.with_extra_args_support(tx)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        state = state if key is None else corrected.with_noise_from(key, state)
        updates, state = open_to_keywords.update(grads, state, params, **keywords)
        if link.built_in and isinstance(state, optax.contrib.ScheduleFreeState) and link.argument("b1") is not None:
            # optax stores b1 once, but a resumed run may have another.
            state = state._replace(b1=jnp.full_like(state.b1, link.argument("b1")))
        return updates, state

    return update


def _searching(tx: Any, plan: Plan, lend: Lend | None) -> Callable[..., tuple[PyTree, PyTree]]:
    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        if lend is None:  # only the other links are being tried
            return grads, state
        updates, state = tx.update(grads, state, params, **lend(plan, params))
        return updates, line_search.with_finite_info(state)

    return update


def _by_cohort(
    plan: Plan, tx: optax.GradientTransformation, groups: tuple[tuple[str, ...], ...]
) -> optax.GradientTransformation:
    cohort = {path: str(index) for index, group in enumerate(groups) for path in group}
    return optax.partition(
        {str(index): tx for index in range(len(groups))},
        lambda tree: jax.tree.map_with_path(lambda path, _: cohort[trees.leaf_at(plan, path).first_layer.path], tree),
    )


def abstract_weights(plan: Plan, learner: str) -> dict[LeafKey, jax.ShapeDtypeStruct]:
    """A learner's leaves as its chain gets them."""
    return {leaf.key: jax.ShapeDtypeStruct(leaf.shape, upcast_dtype(leaf.dtype)) for leaf in plan.owned[learner]}
