"""Guards what the benchmarks gained, on the compiled program instead of on time."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from scripts.benchmarks import workloads
from tests.support.helpers import ADAM, assert_close, assert_identical, compilations, single, sweep

pytestmark = pytest.mark.cpu_program
TREE = workloads.transformer(1, 256)
SIZE = 4 * sum(x.size for x in jax.tree.leaves(TREE))


def compiled(side, inputs=TREE):
    init, step = side
    return jax.jit(step, donate_argnums=0).lower(jax.eval_shape(init, TREE), inputs).compile()


@pytest.mark.parametrize("guarded", [True, False])
def test_the_update_works_in_place(guarded):
    program = compiled(workloads.ours(workloads.adam_groups(guarded)))
    assert program.memory_analysis().temp_size_in_bytes < 0.02 * SIZE


@pytest.mark.parametrize("own", [{}, {"lookahead": {"period": 5}}, {"master_weights": True}])
@pytest.mark.device
def test_copies_of_the_weights_are_updated_in_place(own):
    tree = {
        str(index): jax.ShapeDtypeStruct((256, 512), "bfloat16" if "master_weights" in own else "float32")
        for index in range(4)
    }
    init, step = workloads.ours(single(ADAM, own, averages={"ema": {"decay": 0.9}}))
    program = jax.jit(step, donate_argnums=0).lower(init(tree), tree).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 256 * 512


def test_without_guards_it_does_the_work_of_optax():
    ours = compiled(workloads.ours(workloads.adam_groups(False), metrics=False)).cost_analysis()
    theirs = compiled(workloads.peer(workloads.optax_adam_groups(False))).cost_analysis()
    assert ours["bytes accessed"] < 1.01 * theirs["bytes accessed"]


def whole_step(learner):
    def loss_fn(variables, batch, key):
        return sum(jnp.sum(jnp.sin(x * batch.mean())) for x in jax.tree.leaves(variables))

    def step(carry, batch):
        return learner.step(loss_fn, *carry, batch)[:2]

    return compiled((lambda p: ({"params": p}, learner.init({"params": p})), step), jnp.ones(8))


def test_microbatches_need_one_accumulator():
    assert whole_step(single(ADAM, microbatches=4)).memory_analysis().temp_size_in_bytes < 1.5 * SIZE


def test_frozen_leaves_are_never_copied():
    learner = single(ADAM, rules=[{"ndim": 2, "update": "none"}, {"learner": "main"}], averages={"ema": {"decay": 0.9}})
    program = compiled(workloads.ours(learner))
    assert program.memory_analysis().temp_size_in_bytes < 0.01 * SIZE
    assert program.cost_analysis()["bytes accessed"] < 0.2 * SIZE


def test_runs_of_a_stack_are_updated_in_place():
    rules = [{"match": "[ab]/[0-5]", "update": "none"}, {"learner": "main"}]
    learner = single(ADAM, {"period": 2}, rules=rules, stacks=[{"match": "a|b"}], averages={"ema": {"decay": 0.9}})
    tree = workloads.shapes({"a": (8, 256, 256), "b": (8, 256, 256)})
    init, step = workloads.ours(learner)
    program = jax.jit(step, donate_argnums=0).lower(init(tree), tree).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * tree["a"].size


def test_init_compiles_no_more_for_more_leaves():
    def programs(layers):
        tree, learner = workloads.filled(workloads.transformer(layers, 3)), single(ADAM, averages={"a": {"decay": 0.5}})
        with compilations() as seen:
            state = learner.init({"params": tree})
        assert_identical(jax.tree.leaves(state.averages["a"].copies)[-1], tree["embedding"])
        assert len({x.unsafe_buffer_pointer() for x in jax.tree.leaves((tree, state))}) == len(
            jax.tree.leaves((tree, state))
        )
        return len(seen)

    programs(1)
    assert programs(5) == 0


def test_the_norm_of_many_small_leaves():
    tree = workloads.filled(workloads.transformer(10, 2) | workloads.shapes({"large": (100, 100)}))
    learner = single()
    norm = jax.jit(lambda v, s: learner.update(v, s, tree)[2]["grad_norm"])
    expected = sum(np.sum(np.float64(x) ** 2) for x in jax.tree.leaves(tree)) ** 0.5
    assert_close(norm({"params": tree}, learner.init({"params": tree})), expected)


def test_stochastic_rounding_works_in_place():
    tree = {str(index): jax.ShapeDtypeStruct((256, 512), "bfloat16") for index in range(4)}
    init, step = workloads.ours(workloads.single({"name": "adamw", "learning_rate": 1e-3}, clip_global_norm=1))
    program = jax.jit(step, donate_argnums=0).lower(init(tree), tree).compile()
    assert program.memory_analysis().temp_size_in_bytes < 256 * 512


@sweep("name", workloads.CHECKED)
def test_an_optimizer_with_a_dry_run_equals_optax_with_fewer_temporaries(name):
    arguments, make = workloads.CHECKED[name]
    tree = workloads.shapes(dict.fromkeys("abcd", (256, 128)))
    sides = (
        workloads.ours(single({"name": name, **arguments})),
        workloads.peer(optax.apply_if_finite(make(**arguments), 9)),
    )
    weights, temporaries = [], []
    for init, step in sides:
        carry = init(workloads.filled(tree))
        program = jax.jit(step, donate_argnums=0).lower(carry, tree).compile()
        for seed in range(1, 4):
            carry, _ = program(carry, workloads.filled(tree, seed))
        weights.append(carry[0])
        temporaries.append(program.memory_analysis().temp_size_in_bytes)
    assert_close(*weights, 1e-6)
    assert temporaries[0] < temporaries[1]
