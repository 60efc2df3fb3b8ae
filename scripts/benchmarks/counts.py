"""What a training step costs on H100s, beside hand-written optax: python -m scripts.benchmarks.counts [ROW ...]

These are the counts of XLA's GPU compiler, which needs the `gpu` extra and no GPU. Nothing is run.

    ROWS["microbatches_dp"].costs("ours")
    compare({"name": "lion", "learning_rate": 1e-4}, optax.lion(1e-4), devices=8, fsdp=True).costs("optax")
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from learners.sizing import compiler, costs
from scripts.benchmarks import scanned_transformer as model
from scripts.benchmarks import td3


@dataclasses.dataclass(frozen=True)
class TransformerRow:
    """A whole step of the scanned transformer, with a clip and a skip. Each microbatch has a sequence per device."""

    config: dict
    """Our side. The row adds the clip, the microbatches and ZeRO-1."""
    tx: optax.GradientTransformation
    """optax's side. The row adds the clip and `apply_if_finite`."""
    devices: int = 1
    microbatches: int = 1
    fsdp: bool = False
    zero1: bool = False
    weighted: bool = False
    """Whether the loss is a mean over the tokens that are not padding, so that microbatches differ in weight."""

    sides = ("optax", "ours")
    parameter_count = model.PARAMETER_COUNT

    def costs(self, side):
        return costs.count(self.compile(side))

    def compile(self, side):
        lower = {"optax": lower_optax, "ours": lower_ours}[side]
        mesh = Mesh(np.array(compiler.gpus(f"h100:{self.devices}")), ("data",))
        params = place(model.PARAMS, mesh, is_split=self.fsdp)
        shape = (self.devices * self.microbatches, model.LENGTH)
        batch = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=NamedSharding(mesh, P("data")))
        with jax.set_mesh(mesh):
            return lower(self, params, batch).compile()


def place(tree, mesh, is_split):
    """A tree's shapes on the mesh: split as under FSDP, or replicated."""

    def on_mesh(array):
        spec = model.fsdp_spec(array.shape) if is_split else P()
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(on_mesh, tree)


def lower_ours(row, params, batch):
    config = {"clip_global_norm": 1, "microbatches": row.microbatches}
    if row.zero1:
        config["sharding"] = {"state_axes": ["data"]}
    learner = learners.CompositeLearner(config | row.config)

    def loss_fn(variables, tokens, key):
        if not row.weighted:
            return model.mean_loss(variables["params"], tokens)
        value, weight = model.masked_loss(variables["params"], tokens)
        return learners.Loss(value, weight=weight)

    def step(variables, state, batch):
        return learner.step(loss_fn, variables, state, batch)

    variables = {"params": params}
    return jax.jit(step, donate_argnums=(0, 1)).lower(variables, learner.init(variables), batch)


def lower_optax(row, params, batch):
    tx = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1.0), row.tx), 5)

    def step(params, state, batch):
        microbatches = batch.reshape(-1, row.microbatches, model.LENGTH).swapaxes(0, 1)
        if row.weighted:
            grads = weighted_mean_grads(params, microbatches)
        elif row.microbatches > 1:
            grads = mean_grads(params, microbatches)
        else:
            grads = jax.grad(model.mean_loss)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = place(jax.eval_shape(tx.init, params), batch.sharding.mesh, is_split=row.fsdp or row.zero1)
    shardings = jax.tree.map(lambda array: array.sharding, (params, state))
    return jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings).lower(params, state, batch)


def mean_grads(params, microbatches):
    def add(total, tokens):
        grads = jax.grad(model.mean_loss)(params, tokens)
        return optax.tree.add(total, grads), None

    total, _ = jax.lax.scan(add, optax.tree.zeros_like(params), microbatches)
    return jax.tree.map(lambda grad: grad / len(microbatches), total)


def weighted_mean_grads(params, microbatches):
    def add(total, tokens):
        grads, weight = jax.grad(model.masked_loss, has_aux=True)(params, tokens)
        return optax.tree.add_scale(total, weight, grads), weight

    total, weights = jax.lax.scan(add, optax.tree.zeros_like(params), microbatches)
    total_weight = jnp.maximum(weights.sum(), 1)
    return jax.tree.map(lambda grad: grad / total_weight, total)


class TD3Row:
    """One step of TD3 inside a `scan`. Its networks are tiny, so kernels and waits decide its time."""

    STEPS = 1000
    BUILDERS = {
        "optax": lambda: td3.optax_td3(branch=True),
        "optax, with a select": lambda: td3.optax_td3(branch=False),
        "optax, with a skip": lambda: td3.optax_td3(branch=True, skip=True),
        "optax, with a select and a skip": lambda: td3.optax_td3(branch=False, skip=True),
        "ours": td3.our_td3,
    }

    sides = tuple(BUILDERS)
    parameter_count = None

    def costs(self, side):
        """The peak is that of the whole scan, with all its batches."""
        whole = costs.count(self.compile(side))
        # Fewer than STEPS kernels lie outside the loop, so rounding down leaves exactly those of one step.
        return dataclasses.replace(
            whole,
            memory_traffic_bytes=whole.memory_traffic_bytes // self.STEPS,
            kernels=whole.kernels // self.STEPS,
            waits=whole.waits // self.STEPS,
        )

    def compile(self, side):
        init, step = self.BUILDERS[side]()
        carry = jax.eval_shape(lambda: init(td3.td3_networks()))
        batches = jax.eval_shape(lambda: td3.td3_batches(self.STEPS))
        (device,) = compiler.gpus("h100:1")
        sharding = jax.sharding.make_single_device_sharding(device)

        def steps(carry, batches):
            return jax.lax.scan(step, carry, batches)

        return jax.jit(steps, in_shardings=sharding, donate_argnums=0).lower(carry, batches).compile()


def compare(optimizer, tx, **options):
    """The row for one optimizer on all parameters: ours from a config's `optimizer` entry, and optax's from `tx`."""
    config = {"rules": [{"learner": "all"}], "learners": {"all": {"optimizer": optimizer}}}
    return TransformerRow(config, tx, **options)


def adamw(**options):
    return compare({"name": "adamw", "learning_rate": 1e-3}, optax.adamw(1e-3), **options)


def muon(ns_dtype="float32", **options):
    """Muon for the layers' matrices, and AdamW for the rest."""
    config = {
        "stacks": [{"match": "layers"}],
        "rules": [{"match": "layers/.*", "ndim": 2, "learner": "muon"}, {"learner": "adamw"}],
        "learners": {
            "muon": {"optimizer": {"name": "muon", "learning_rate": 0.02, "ns_dtype": ns_dtype}},
            "adamw": {"optimizer": {"name": "adamw", "learning_rate": 0.02}},
        },
    }

    def dimension_numbers(params):
        stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
        return jax.tree.map(lambda param: stacked if param.ndim == 3 else None, params)

    return TransformerRow(config, optax.contrib.muon(0.02, muon_weight_dimension_numbers=dimension_numbers), **options)


ROWS = {
    "adamw": adamw(),
    "yogi": compare({"name": "yogi", "learning_rate": 1e-3}, optax.yogi(1e-3)),
    "prodigy": compare({"name": "prodigy", "learning_rate": 1e-3}, optax.contrib.prodigy()),
    "zero1": adamw(devices=8, zero1=True),
    "microbatches": adamw(microbatches=8),
    "microbatches_weighted": adamw(microbatches=8, weighted=True),
    "microbatches_dp": adamw(microbatches=8, devices=8),
    "microbatches_dp_weighted": adamw(microbatches=8, devices=8, weighted=True),
    "microbatches_fsdp": adamw(microbatches=8, devices=8, fsdp=True),
    "microbatches_zero1": adamw(microbatches=8, devices=8, zero1=True),
    "muon": muon(),
    "muon_bfloat16": muon("bfloat16"),
    "muon_dp": muon(devices=8),
    "muon_fsdp": muon(devices=8, fsdp=True),
    "td3": TD3Row(),
}


def print_line(name, side, *cells):
    print(f"{name:<26}{side:<32}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def counts(names=tuple(ROWS)):
    print(f"\nOne step on one H100, by the compiler of jax {jax.__version__}.")
    print("Peak memory, memory traffic and network traffic are in bytes for each parameter of the model.\n")
    print_line("row", "side", "peak", "memory", "network", "kernels", "waits")
    for name in names:
        row = ROWS[name]
        for side in row.sides:
            step = row.costs(side)
            sizes = (step.peak_bytes, step.memory_traffic_bytes, step.network_traffic_bytes)
            cells = [f"{size / row.parameter_count:.1f}" if row.parameter_count else "" for size in sizes]
            print_line(name, side, *cells, step.kernels, step.waits)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - ROWS.keys():
        sys.exit(f"No such row: {', '.join(unknown)}. The rows: {', '.join(ROWS)}.")
    jax.config.update("jax_platforms", "cpu")  # the CUDA plugin is to compile, not to look for a GPU
    counts(sys.argv[1:] or ROWS)
