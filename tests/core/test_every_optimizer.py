import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import learners
from learners.config import registry, trial
from learners.core.update import overflow
from tests.support.every_optimizer import NAMES, NEED_FUNCTIONS, QUICK, arguments, descending
from tests.support.helpers import (
    SGD,
    assert_close,
    assert_identical,
    params,
    plain,
    random_like,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_no_optimizer_of_optax_is_missing():
    aliases = {name for name, f in vars(optax).items() if getattr(f, "__module__", "").endswith(".alias")}
    assert len(aliases) > 25
    assert aliases <= {*NAMES}


STEPS = 20
# A trust ratio moves a scalar by its own size. It lands on 0 or an ulp beside it, and the ratio jumps at 0.
NO_VECTORS, NO_SCALARS = {"muon"}, {"muon", "sm3", "scale_by_sm3", "scale_by_trust_ratio"}


class Sweep:
    """One optimizer on a model with every awkward kind of leaf, and plain optax on the layers that it trains."""

    def __init__(self, name):
        ours, theirs = arguments(name)
        self.traits = registry.traits_of(name)
        if "learning_rate" in ours and "learning_rate" not in self.traits.fixed_arguments:
            ours["learning_rate"] = {"input": "rate"}
        self.optimizer = {"name": name, **ours}
        self.chain = descending(self.optimizer, inputs={"rate": 0.05})
        self.tx = getattr(optax if hasattr(optax, name) else optax.contrib, name)(**theirs)
        self.keywords = {"value": jnp.float32(1.5)} if self.traits.needs_loss else {}

        self.axis = len(name) % 2
        layer = {"kernel": (4, 3)} | ({} if name in NO_VECTORS else {"scale": (3,)})
        self.layers = {str(number): random_tree(number, **layer) for number in range(3)}
        self.own = random_tree(a=(8, 32), **({} if name in NO_SCALARS else {"scalar": ()}))
        self.own["layers"] = {number: self.layers[number] for number in "12"}
        self.gradients = jax.tree.map(lambda x: np.zeros((STEPS, *x.shape), x.dtype), self.own)
        self.gradients = jax.tree.map(np.asarray, random_like(self.gradients, 1))
        self.variables = {"params": self.stacked(self.own)}

    def stacked(self, own, lead=()):
        """With a frozen layer, leaves without elements, and a leaf of another learner."""
        frozen = jax.tree.map(lambda x: np.broadcast_to(x, (*lead, *x.shape)), self.layers["0"])
        layers = jax.tree.map(lambda *x: np.stack(x, len(lead) + self.axis), frozen, *own["layers"].values())
        shapes = {"no rows": (0, 4), "no columns": (4, 0), "other": (2,)}
        return own | {"layers": layers} | {name: np.ones((*lead, *x), np.float32) for name, x in shapes.items()}

    def learner(self, **options):
        return learners.CompositeLearner(
            {
                "inputs": {"rate": 0.05},
                "stacks": [{"match": "layers", "axis": self.axis}],
                "rules": [
                    {"match": "layers/0/.*", "update": "none"},
                    {"match": "other", "learner": "other"},
                    {"learner": "main"},
                ],
                "learners": {
                    "main": {"optimizer": self.chain, **options},
                    "other": {"optimizer": SGD | {"learning_rate": {"input": "rate"}}},
                },
            }
        )

    def ours(self, learner):
        """From the factors on each step's gradients and rate, to the weights after each step and the last state."""

        def step(carry, given):
            grads, size, rate = given
            grads = jax.tree.map(lambda x: size * x, grads)
            *carry, metrics = learner.update(*carry, grads, inputs={"rate": 0.05 * rate}, value=1.5)
            return tuple(carry), (carry[0]["params"], metrics["skipped"])

        start, gradients = (self.variables, learner.init(self.variables)), self.stacked(self.gradients, (STEPS,))
        return jax.jit(lambda sizes, rates: jax.lax.scan(step, start, (gradients, sizes, rates)))

    @functools.cached_property
    def theirs(self):
        """From the gradients, to optax's updates and to the weights after each step."""
        sign = -1 if len(self.chain) == 2 else 1

        def step(carry, grads):
            updates, state = self.tx.update(grads, carry[1], carry[0], **self.keywords)
            weights = jax.tree.map(lambda x, update: x + sign * update.reshape(x.shape), carry[0], updates)
            return (weights, state), (updates, weights)

        def train(gradients):
            first, _ = step((self.own, self.tx.init(self.own)), at(gradients, 0))  # it may change the state's types
            return jax.lax.scan(step, first, jax.tree.map(lambda x: x[1:], gradients))[1]

        return jax.jit(train)


def at(tree, step):
    return jax.tree.map(lambda x: x[step], tree)


@sweep("name", NAMES, quick=QUICK)
@jax.numpy_rank_promotion("allow")  # one of optax's own relies on it
def test_every_optimizer(name):
    case, ones = Sweep(name), np.ones(STEPS, np.float32)
    learner = case.learner()
    train = case.ours(learner)
    (_, state), (weights, _) = jax.device_get(train(ones, ones))
    updates, expected = jax.device_get(case.theirs(case.gradients))

    # It equals optax on the unrolled layers. Their weights start one step later.
    assert_close(at(weights, 3) | {"other": np.ones(2)}, case.stacked(at(expected, 2)), 1e-4)

    # It is as independent as its traits say.
    if not case.traits.couples_leaves:
        leap = case.gradients["a"].copy()
        leap[:, 0, 0] = 100
        after, _ = jax.device_get(case.theirs(case.gradients | {"a": leap}))
        assert_identical(after["layers"], updates["layers"])
        if case.traits.elementwise:
            assert_identical(after["a"].reshape(STEPS - 1, -1)[:, 1:], updates["a"].reshape(STEPS - 1, -1)[:, 1:])

    # It is refused exactly if it would climb.
    if name.startswith(("scale_by_", "trace")):
        steady, _ = case.theirs(jax.tree.map(np.ones_like, case.gradients))
        assert (np.asarray(steady["a"])[0].sum() > 0) == (len(case.chain) == 2)

    # It survives a gradient of 0 at a rate of 0, a rate of 0 alone, and a gradient of 0 alone.
    sizes, rates = np.float32([0, 1, 0, *ones[3:]]), np.float32([0, 0, *ones[2:]])
    end, (_, skipped) = jax.device_get(train(sizes, rates))
    assert not any(np.isnan(np.float32(x)).any() for x in plain(end[1]).values())
    assert all(np.isfinite(x).all() for x in plain(end[0]).values())
    assert not skipped[3 if overflow.needs_check(state.plan, "main") else 0 : 5].any()

    # `init` is rightly told what starts at zero, and a step keeps all types, also of half-precision weights.
    assert_identical(learner.init(case.variables), jax.jit(learner.init)(case.variables))
    narrow = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), case.variables)
    before = narrow, learner.init(narrow)
    after = jax.eval_shape(learner.update, *before, case.variables["params"], value=1.5)[:2]
    chex.assert_trees_all_equal_shapes_and_dtypes(after, before)
    assert not any(x.weak_type for x in jax.tree.leaves(after))

    # In int8 it is refused, or stays near float32.
    if trial.why_not_narrowed(learner.config.learners["main"].optimizer):
        with pytest.raises(learners.ConfigError, match="int8 cannot be used"):
            case.learner(state_dtype="int8")
        return
    if "int8" in case.traits.unbounded_in:
        with pytest.raises(learners.ConfigError, match="many times its rate"):
            case.ours(case.learner(state_dtype="int8"))(ones, ones)
        return
    (coarse, coarse_state), _ = case.ours(case.learner(state_dtype="int8"))(ones, ones)
    found, exact = (np.asarray(x) - case.own["a"] for x in (coarse["params"]["a"], weights["a"][-1]))
    assert coarse_state.applied == state.applied
    bound = 0.2 if case.traits.couples_leaves else 0.12  # these also take their step size from the moments
    assert np.linalg.norm(found - exact) <= bound * np.linalg.norm(exact)


@pytest.mark.parametrize("name", sorted({*registry.REFUSED, *NEED_FUNCTIONS}))
def test_what_cannot_work_is_refused_with_a_reason(name):
    with pytest.raises(learners.ConfigError, match="cannot work here|Python function"):
        single({"name": name})


def test_step_supplies_the_loss_and_update_asks_for_it():
    learner, variables = single({"name": "polyak_sgd"}), params(w=2)
    state = learner.init(variables)
    assert learner.step(lambda v, *_: v["params"]["w"] ** 2, variables, state)[0]["params"]["w"] == 1
    assert learner.update(variables, state, {"w": 1.0}, value=jnp.nan)[2]["skipped"] == 1
    with pytest.raises(learners.ConfigError, match="value=loss"):
        learner.update(variables, state, {"w": 1.0})


def test_schedule_free_in_a_chain_gives_its_evaluation_weights():
    chain = [{"name": "clip", "max_delta": 0.5}, {"name": "schedule_free_adamw", "learning_rate": 0.1}]
    learner = learners.CompositeLearner(
        {
            "rules": [{"match": "a", "learner": "a"}, {"learner": "b"}],
            "learners": {"a": {"optimizer": chain}, "b": {"optimizer": SGD}},
        }
    )
    tree = random_tree(a=(5,), b=(2,))
    variables, state = run(learner, {"params": tree}, 8)
    live, opt_state = run_optax(optax.chain(optax.clip(0.5), optax.contrib.schedule_free_adamw(0.1)), tree["a"], 8)
    expected = params(a=optax.contrib.schedule_free_eval_params(opt_state[1], live), b=variables["params"]["b"])
    assert_close(learner.eval_variables(variables, state), expected)


def test_a_registered_optimizer_gets_schedules_and_keywords():
    @learners.register("Tilted")
    def tilted(learning_rate, flavour="plain"):
        def update(grads, state, params=None, *, tilt, **_):
            return jax.tree.map(lambda g: -learning_rate * tilt(g), grads), state

        return optax.GradientTransformationExtraArgs(lambda _: (), update)

    learners.register("halving", lambda start: lambda count: start * 0.5**count)
    learner, variables = (
        single({"name": "tilted", "learning_rate": {"name": "halving", "start": 2}, "flavour": "x"}),
        params(w=0),
    )
    state = learner.init(variables)
    for _ in range(2):
        variables, state, _ = learner.update(variables, state, {"w": 3.0}, tilt=jnp.square)
    assert variables["params"]["w"] == -27
    with pytest.raises(learners.ConfigError, match="built in"):
        learners.register("Adam", tilted)
