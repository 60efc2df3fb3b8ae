"""What a step may cost on an accelerator, by the GPU compiler's exact counts. Sizes are in bytes a parameter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import learners
from learners.config import registry
from learners.sizing import compiler, costs
from scripts.benchmarks import counts, td3, workloads
from scripts.benchmarks import scanned_transformer as model
from tests.sizing.marks import needs_gpu
from tests.support.every_optimizer import NAMES, arguments, descending
from tests.support.helpers import ADAM, single

pytestmark = [needs_gpu, pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
hoists_reductions = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older compilers reduce each microbatch")


@functools.cache
def per_parameter(row, side="ours"):
    step = counts.ROWS[row].costs(side)
    sizes = {"peak": step.peak_bytes, "memory": step.memory_traffic_bytes, "network": step.network_traffic_bytes}
    return {name: size / model.PARAMETER_COUNT for name, size in sizes.items()}


@pytest.mark.parametrize(
    ("row", "measure", "limit"),
    [
        ("adamw", "peak", 16.3),
        ("adamw", "memory", 81),
        ("yogi", "peak", 16.3),
        ("zero1", "peak", 9.6),
        ("zero1", "network", 8),
        ("microbatches", "peak", 17),
        ("microbatches_weighted", "peak", 17),
        ("microbatches_fsdp", "peak", 2.5),
        ("microbatches_dp", "peak", 20.3),
        pytest.param("microbatches_dp", "network", 8, marks=hoists_reductions),
        pytest.param("microbatches_dp_weighted", "network", 8, marks=hoists_reductions),
        pytest.param("microbatches_zero1", "network", 20, marks=hoists_reductions),
        ("muon_bfloat16", "memory", 160),
    ],
)
def test_a_whole_step(row, measure, limit):
    assert per_parameter(row)[measure] <= limit


def on_a_gpu(tree):
    (device,) = compiler.gpus("h100:1")
    sharding = jax.sharding.make_single_device_sharding(device)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def count(step, carry, *inputs):
    return costs.count(jax.jit(step, donate_argnums=0).lower(*on_a_gpu((carry, *inputs))).compile())


def gradients(params, value):
    """Temporary arrays, as a backward pass leaves them. That pass itself would take most of the time to compile."""
    return jax.lax.optimization_barrier(jax.tree.map(lambda param: jnp.full_like(param, value), params))


def cost_of_ours(learner):
    def step(carry, value):
        return learner.update(*carry, gradients(carry[0]["params"], value), value=value)

    variables = {"params": model.PARAMS}
    return count(step, (variables, learner.init(variables)), np.float32(1))


def cost_of_optax(tx, needs_loss):
    def step(carry, value):
        params, state = carry
        keywords = {"value": value} if needs_loss else {}
        updates, state = tx.update(gradients(params, value), state, params, **keywords)
        return optax.apply_updates(params, updates), state

    return count(step, (model.PARAMS, jax.eval_shape(tx.init, model.PARAMS)), np.float32(1))


# L-BFGS holds its results, Muon has rows of its own, and optax's `set_to_zero` needs no gradients at all.
LEFT_OUT = {"lbfgs", "scale_by_lbfgs", "muon", "set_to_zero"}
SWEPT = sorted({*NAMES} - LEFT_OUT - {f"scale_by_{name}" for name in NAMES})


@pytest.mark.parametrize("name", SWEPT)
def test_every_optimizer_needs_the_memory_of_plain_optax(name):
    ours, theirs = arguments(name)
    if "mask" in ours:
        ours["mask"] = {"match": "embed"}
        theirs["mask"] = {key: key == "embed" for key in model.PARAMS}
    tx = getattr(optax if hasattr(optax, name) else optax.contrib, name)(**theirs)
    with jax.numpy_rank_promotion("allow"):  # `scale_by_distance_over_gradients` relies on it
        peer = cost_of_optax(tx, registry.traits_of(name).needs_loss)
        step = cost_of_ours(single(descending({"name": name, **ours})))
    is_transposed = name in ("adafactor", "scale_by_factored_rms") and jax.__version_info__ < (0, 12)  # in the dry run
    assert step.peak_bytes <= (1.06 if is_transposed else 1.05) * peer.peak_bytes


@pytest.mark.parametrize(
    ("options", "config", "arrays"),
    [
        ({}, {"averages": {"ema": {"decay": 0.9}}}, 5),
        ({}, {"averages": {"ema": {"decay": 0.9, "period": 10}}}, 5),
        ({}, {"averages": {"ema": {"decay": 0.9}}, "skip": {"nonfinite": False}}, 5),
        ({"lookahead": {"period": 5}}, {}, 5),
        ({"start_step": 10}, {}, 4),
        ({}, {"accumulate": 4}, 5),
        ({"state_dtype": "bfloat16"}, {}, 3),
        ({"state_dtype": "int8"}, {}, 2.5),
    ],
    ids=str,
)
def test_a_feature_keeps_no_copy(options, config, arrays):
    """`arrays` counts the weights, their gradients and the state, as float32 arrays of the model's size."""
    peak = cost_of_ours(single(ADAM, options, **config)).peak_bytes
    assert peak < 1.01 * arrays * 4 * model.PARAMETER_COUNT


@pytest.mark.parametrize(
    ("optimizer", "options", "config"),
    [
        (ADAM, {"period": 2}, {}),
        (ADAM, {}, {"accumulate": 4}),
        ({"name": "lamb", "learning_rate": 1e-3}, {}, {}),
    ],
    ids=["a phase", "accumulation", "a rare dry run"],
)
def test_rare_work_on_a_large_model_has_a_branch(optimizer, options, config):
    assert cost_of_ours(single(ADAM)).waits == 0
    assert cost_of_ours(single(optimizer, options, **config)).waits == 1


def test_td3_has_no_branch_and_few_kernels():
    ours = counts.ROWS["td3"].costs("ours")
    assert ours.waits == 0
    assert ours.kernels <= counts.ROWS["td3"].costs("optax, with a select and a skip").kernels


@pytest.mark.parametrize("optimizer", ["adam", "lamb", "yogi"])
def test_a_small_model_has_no_branch_even_for_its_metrics(optimizer):
    averages = {"target": {"decay": 0, "period": 100}, "ema": {"decay": 0.9}}
    learner = single({"name": optimizer, "learning_rate": 1e-3}, {"lookahead": {"period": 5}}, averages=averages)
    variables = {"params": td3.td3_networks()["actor"]}

    def step(carry, batch):
        return learner.step(lambda v, x, key: jnp.mean(td3.mlp(v["params"], x) ** 2), *carry, batch)

    batch = jax.ShapeDtypeStruct((256, td3.OBSERVATION), jnp.float32)
    assert count(step, (variables, learner.init(variables)), batch).waits == 0


@pytest.mark.parametrize("name", ["adamw", "yogi", "muon"])
def test_nothing_grows_from_32_devices_to_256(name):
    """On the 80 layers of a 70B model, so that the larger mesh has more devices than matrices of a shape."""
    block = workloads.llama("70B")["blocks"]["0"]
    stacks = {
        key: jax.ShapeDtypeStruct((80, *x["kernel"].shape), "float32") for key, x in block.items() if "kernel" in x
    }
    learner = single({"name": name, "learning_rate": 1e-3}, stacks=[{"match": "blocks"}], clip_global_norm=1)
    small, large = (learners.fit(learner.config, {"params": {"blocks": stacks}}, gpu=f"h100:{n}") for n in (32, 256))
    assert large.bytes["temporaries"] <= small.bytes["temporaries"]
    assert large.network_traffic_bytes <= small.network_traffic_bytes
    assert large.kernels <= 1.1 * small.kernels
