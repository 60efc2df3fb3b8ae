"""A scanned model against its unrolled twin, whose updates other tests hold to optax."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    put,
    random_like,
    random_tree,
    run_optax,
    sweep,
)
from tests.support.stack_configs import ADAFACTOR, EVERYTHING, MUON
from tests.support.twins import FROZEN, assert_twins, config, stack, stack_all, train, unrolled, with_stacks

LAMB = {"name": "lamb", "learning_rate": 0.1}


def test_lamb_on_a_stack_equals_optax_on_the_layers():
    found, _, _ = train(with_stacks(config(LAMB)), stack_all(unrolled()), 3, axis=0)
    assert_close(found["params"], stack(run_optax(optax.lamb(0.1), unrolled()["params"], 3)[0]))


@sweep("axis", [0, 1, -1], quick=[1])
def test_freezing_masks_decay_phases_and_averages_in_one_stack(axis):
    variables, _, metrics = assert_twins(EVERYTHING, axis, steps=4)
    first = jax.tree.map(lambda x: x.take(0, axis), variables["params"]["layers"])
    assert_identical(first, unrolled()["params"]["layers"]["0"])
    assert "matrices/grad_norm/layers/2/kernel" in metrics


@both_meshes
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["layers", "rows"])
@pytest.mark.slow
def test_a_stack_may_be_split_along_any_axis(kind, spec):
    mesh = mesh_of(kind, x=4, y=2)
    specs = {"params": {"layers": {"kernel": spec, "scale": spec}, "head": P()}}
    recipe = EVERYTHING | {"sharding": {"state_axes": "y"}, "metrics": {"per_leaf": True}}
    learner = with_stacks(recipe)
    variables, state, _ = train(learner, put(stack_all(unrolled()), mesh, specs), 4, axis=0)
    assert_close(variables, stack_all(train(learners.CompositeLearner(recipe), unrolled(), 4)[0]))
    for tree in (variables, learner.eval_variables(variables, state, average="top")):
        assert is_split_as(tree["params"]["layers"]["kernel"], spec)
    momentum = state.learners["matrices"].optimizer[0][0].mu["layers"]["{1..1}"]["kernel"]
    assert momentum.addressable_shards[0].data.shape == (1, 1, 6)


def test_factored_state_follows_the_axes_of_its_stack():
    mesh, specs = mesh_of(x=4, y=2), {"layers": {"kernel": P("x", None, "y"), "scale": P()}, "head": P()}
    state = with_stacks(config(ADAFACTOR), 1).init(put(stack_all(unrolled(), 1), mesh, {"params": specs}))
    factored = state.learners["main"].optimizer[0][0]
    assert is_split_as(factored.v_row["layers"]["kernel"], P(None, "y"))
    assert is_split_as(factored.v_col["layers"]["kernel"], P(None, "x"))


def test_frozen_layers_have_no_state_and_count_in_no_norm():
    learner = with_stacks(config(rules=[{"match": "layers/[0-2]/.*", "update": "none"}], averages={"a": {"decay": 0}}))
    variables = stack_all(unrolled())
    state = learner.init(variables)
    assert sum(x.size for x in jax.tree.leaves(state) if x.ndim) == 3 * (48 + 8 + 48)
    grads = jax.tree.map(jnp.ones_like, variables["params"])
    grads["layers"] = jax.tree.map(lambda x: x.at[:3].set(jnp.nan), grads["layers"])
    metrics = learner.update(variables, state, grads)[2]
    assert (metrics["skipped"], float(metrics["grad_norm"])) == (0, pytest.approx(104**0.5))


def test_a_nan_is_traced_to_its_layer():
    learner, variables = with_stacks(config(metrics={"per_leaf": True})), stack_all(unrolled())
    grads = random_like(variables["params"], 1)
    grads["layers"]["scale"] = grads["layers"]["scale"].at[2, 0].set(jnp.nan)
    metrics = learner.update(variables, learner.init(variables), grads)[2]
    assert [name for name, x in metrics.items() if "/layers/" in name and np.isnan(x)] == [
        "main/grad_norm/layers/2/scale"
    ]


@pytest.mark.parametrize("own", [{"master_weights": True}, {"offload": True}, {"state_dtype": "bfloat16"}], ids=str)
@pytest.mark.slow
def test_storage_options_hold_for_runs(own):
    like = optax.tree.cast(unrolled(), jnp.bfloat16) if "master_weights" in own else unrolled()
    assert_twins(config(LAMB, own, [FROZEN], averages={"ema": {"decay": 0.5, "offload": True}}), 1, like, 2)


def test_state_updates_reach_only_the_layers_that_take_them():
    rules = [FROZEN, {"match": "layers/1/.*", "learner": "main", "update": "optimizer"}]
    learner, variables = with_stacks(config(SGD, {"lookahead": True}, rules)), stack_all(unrolled())
    written = {"params": {"layers": {"scale": jnp.full((4, 8), 7.0).at[:2].set(jnp.nan)}}}
    grads = jax.tree.map(jnp.ones_like, variables["params"])
    new, state, _ = learner.update(variables, learner.init(variables), grads, state_updates=written)
    old = variables["params"]["layers"]["scale"]
    assert_close(new["params"]["layers"]["scale"], old.at[1].add(-1).at[2:].set(7))
    assert_close(learner.eval_variables(new, state)["params"]["layers"]["scale"], old.at[2:].set(7))


def test_a_registered_optimizer_sees_the_tree_of_the_twin():
    @learners.register("by_layer_name")
    def by_layer_name():
        def update(grads, state, params=None):
            scale = jnp.linalg.norm(grads["layers"]["2"]["scale"])
            return jax.tree.map(lambda g, s: -g / scale + s, grads, state), jax.tree.map(jnp.mean, grads)

        return optax.GradientTransformation(lambda params: jax.tree.map(lambda _: jnp.zeros(()), params), update)

    assert_twins(config({"name": "by_layer_name"}, rules=[FROZEN]), 1)


@pytest.mark.slow
def test_muon_numbers_the_axes_of_one_layer():
    like = unrolled(layer={"query": (4, 2, 3), "experts": (2, 4, 3)})
    axes = [{"match": ".*/query", "reduction_axis": 0, "output_axis": [1, 2]}]
    optimizer = MUON | {"stack_axis": 0, "muon_weight_dimension_numbers": axes}
    assert_twins(config(optimizer, rules=[{"match": "head", "update": "none"}]), 1, like)
    nested = {"name": "masked", "inner": [optimizer, {"name": "scale_by_trust_ratio"}], "mask": {"match": ".*"}}
    assert_twins(config(nested, rules=[{"match": "head", "update": "none"}]), 1, like)


@pytest.mark.parametrize("axis", [0, 1])
def test_stack_axis_keys_mean_the_same_with_stacks(axis):
    scales = [{"match": "layers/.*", "layer_decay": 0.5, "stack_axis": axis}]
    recipe = config(MUON | {"stack_axis": axis}, rules=[{"match": "head|.*/scale", "update": "none"}], lr_scales=scales)
    before, after = (
        train(learner, stack_all(unrolled(), axis), 2, axis=axis)[0]
        for learner in (learners.CompositeLearner(recipe), with_stacks(recipe, axis))
    )
    assert_close(after, before)


def test_sharding_rules_see_the_stored_array():
    rules = [{"match": "layers/kernel", "ndim": 3, "spec": [None, "x", None]}]
    with jax.set_mesh(mesh_of(x=4)):
        shardings, _ = with_stacks(config(rules=[FROZEN], sharding={"rules": rules})).shardings(stack_all(unrolled()))
    assert shardings["params"]["layers"]["kernel"].spec == P(None, "x", None)


def test_as_optax_and_adopt_serve_runs():
    recipe, tree = config(rules=[FROZEN]), stack(unrolled()["params"])
    learner = with_stacks(recipe)
    ours, theirs = run_optax(learner.as_optax(), tree, 3)[0], run_optax(optax.adam(0.1), tree, 3)[0]
    assert_identical(ours["layers"]["kernel"][0], tree["layers"]["kernel"][0])
    assert_close(ours["layers"]["kernel"][1:], theirs["layers"]["kernel"][1:])

    halfway, opt_state = run_optax(optax.adam(0.1), tree, 2)
    state = learner.adopt({"params": halfway}, opt_state)
    after = learner.update({"params": halfway}, state, random_like(tree, 3))[0]["params"]
    assert_close(after["layers"]["kernel"][1:], theirs["layers"]["kernel"][1:])


@pytest.mark.parametrize("optimizer", [ADAM, MUON, LAMB], ids=lambda optimizer: optimizer["name"])
def test_the_program_does_not_grow_with_the_depth(optimizer):
    def instructions(depth):
        decay = [{"match": r"layers/(?P<layer>\d+)", "layer_decay": 0.9}]
        learner = with_stacks(config(optimizer, rules=[{"match": "layers/[0-3]", "update": "none"}], lr_scales=decay))
        tree = {"params": {"layers": jax.ShapeDtypeStruct((depth, 8, 8), jnp.float32)}}
        return jax.jit(learner.update).lower(tree, learner.init(tree), tree["params"]).as_text().count("stablehlo.")

    assert instructions(80) == instructions(8)


@pytest.mark.parametrize(
    ("stacks", "message"),
    [
        ([{"match": "layer"}], "stacks[0]: 'layer' is a prefix of no path"),
        ([{"match": "params/layers"}], "Nearest prefix: layers"),
        ([{"match": "layers", "axis": 2}], "stacks[0].axis: there is no axis 2 in layers/scale [4, 8]"),
        ([{"match": "odd"}], "under odd differ in their depth: 2 in odd/a [2, 3]; 3 in odd/b [3]"),
        ([{"match": "layers"}, {"match": "layers/kernel"}], "earlier entries took: layers/kernel"),
        ([{"axis": 0}], "stacks[0].match"),
    ],
)
def test_an_entry_that_does_not_fit_names_the_leaves(stacks, message):
    variables = {"params": stack(unrolled()["params"]) | {"odd": random_tree(a=(2, 3), b=(3,))}}
    with pytest.raises(learners.ConfigError, match=re.escape(message)):
        learners.CompositeLearner(config(stacks=stacks)).init(variables)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (config(rules=[{"match": "layers/kernel", "update": "none"}]), "holds its layer's number"),
        (config(MUON), "cannot read layers/0/scale, of shape"),
        (config(SGD, {"kfac": True}), "layers/0/scale is no Dense"),
        (config(lr_scales=[{"match": "layers/.*", "layer_decay": 0.5, "stack_axis": 1}]), "on another axis than 1"),
    ],
)
def test_a_config_for_the_stored_form_is_refused_with_the_fix(recipe, message):
    with pytest.raises(learners.ConfigError, match=message):
        with_stacks(recipe).init(stack_all(unrolled()))


def paths_of(stacks, variables):
    explanation = learners.CompositeLearner(config(stacks=stacks)).explain(variables)
    return sorted(group.path for rule in explanation.rules for group in rule.groups)


def test_what_counts_as_a_stack():
    stacks = [{"match": "layers"}]
    like = unrolled(layer={"kernel": (8, 6), "bias": (6,)})
    assert paths_of(stacks, like) == paths_of(stacks, stack_all(like))
    scanned_list = {"params": {"layers": [jnp.ones((3, 2, 2)), jnp.ones((3, 2))]}}
    assert paths_of(stacks, scanned_list) == ["layers/{0..2}/0", "layers/{0..2}/1"]
    square = {"params": {"layers": [jnp.ones((3, 3))] * 2}}
    with pytest.raises(learners.ConfigError, match="If the model is unrolled, say `optional: true`"):
        paths_of(stacks, square)
    assert paths_of([{"match": "layers", "optional": True}], square) == ["layers/{0..1}"]
    assert paths_of([{"match": r"layers/\d+"}], square) == ["layers/{0..1}/{0..2}"]

    mixed = {"params": {"layers": random_tree(w=(5, 2), tied=(7,))}, "batch_stats": {"layers": random_tree(m=(2, 5))}}
    stacks = [{"match": "layers", "collection": "params", "axis": 1, "exclude": ".*/tied"}]
    stacks += [{"match": "layers", "collection": "batch_stats"}]
    assert paths_of(stacks, mixed) == ["batch_stats:layers/{0..1}/m", "layers/tied", "layers/{0..1}/w"]


def test_explain_folds_layers_and_counts_as_for_the_twin():
    ours = with_stacks(EVERYTHING, 1).explain(stack_all(unrolled(), 1))
    assert ours.to_dict() == learners.CompositeLearner(EVERYTHING).explain(unrolled()).to_dict()
    assert "layers/{1..2}/kernel" in str(ours)


@pytest.mark.parametrize(("axis", "entry"), [(0, "{match: 'layers'}"), (1, "{match: 'layers', axis: 1}")])
def test_explain_warns_of_a_stack_that_is_not_declared(axis, entry):
    learner = learners.CompositeLearner(config())
    (warning,) = learner.explain(stack_all(unrolled(), axis)).warnings
    assert f"add `stacks: [{entry}]`" in warning
    attention = {"query": random_tree(kernel=(4, 4, 4), bias=(4, 4)), "conv": random_tree(kernel=(3, 3, 4, 4))}
    assert learner.explain({"params": {"block": attention}}).warnings == []
    assert with_stacks(config(), axis).explain(stack_all(unrolled(), axis)).warnings == []
