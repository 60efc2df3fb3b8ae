"""Times this library beside hand-written optax: python -m scripts.benchmarks.run [main | ROW ...]

It runs on the accelerator that JAX finds, or else on the CPU. `main` names the rows that tell most about a device.
"""

import functools
import gc
import os
import sys
import tempfile
import time

os.environ.setdefault("PJRT_NPROC", "32")  # or simulated devices can deadlock

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from learners.tasks import text
from scripts.benchmarks.checkpoints import one_call, side, trained, update
from scripts.benchmarks.counts import counts
from scripts.benchmarks.diloco import diloco
from scripts.benchmarks.few_bytes import FEW, MASTER, few_bytes_gpt2, few_bytes_text
from scripts.benchmarks.loading import loading, many_tensors
from scripts.benchmarks.loop_cost import loop_cost
from scripts.benchmarks.many_steps import many_steps
from scripts.benchmarks.memory import peak_rise
from scripts.benchmarks.td3 import optax_td3, our_td3, td3_batches, td3_networks
from scripts.benchmarks.timing import assert_equal, compare, race, show
from scripts.benchmarks.workloads import (
    CHECKED,
    adam_groups,
    filled,
    kernels,
    optax_adam_groups,
    ours,
    peer,
    shapes,
    single,
    transformer,
)

jax.config.update("jax_num_cpu_devices", 8)
DRY_RUN = """acprop adadelta adan adopt cocob galore madgrad novograd optimistic_adam_v2
optimistic_gradient_descent rprop signum simplified_ademamix yogi"""
MUON = {"name": "muon", "learning_rate": 0.02}
ADAMW = {"name": "adamw", "learning_rate": 1e-3, "eps": 1e-4}  # a large eps keeps rounding noise out of the check


def scale():
    """How many times wider the models are than on a CPU. The largest row then takes under half the device's memory."""
    if jax.default_backend() == "cpu":
        return 1
    return 4 if jax.devices()[0].memory_stats()["bytes_limit"] > 50e9 else 2


def device_count():
    """Times from simulated devices vary too much to tell anything."""
    return 1 if jax.default_backend() == "cpu" else jax.device_count()


def model():
    return transformer(8, 512 * scale())


def guarded():
    def stream(carry, grads):  # reads and writes the same arrays as the update, with next to no arithmetic
        return tuple(jax.tree.map(jnp.add, tree, grads) for tree in carry), None

    tree = model()
    sides = {"ours": ours(adam_groups(True)), "optax": peer(optax_adam_groups(True), ema=True)}
    sides["streaming"] = (lambda params: tuple(jax.tree.map(jnp.copy, params) for _ in range(4)), stream)
    compare("Clip, skip, Adam groups and EMA", sides, lambda: filled(tree), filled(tree, 1), 41, ["streaming"])


def plain():
    tree, learner = model(), adam_groups(False)
    sides = {"ours": ours(learner, metrics=False), "optax": peer(optax_adam_groups(False))}
    sides["ours, reading grad_norm"] = ours(learner)
    compare("No clip, skip or average", sides, lambda: filled(tree), filled(tree, 1), 61)


def muon():
    """The kernels of 8 transformer blocks: four square ones and two of 4:1 in each."""
    mesh, places = jax.make_mesh((device_count(),), ("x",), (AxisType.Auto,)), {"one device": None}
    if mesh.size > 1:
        places |= {"replicated": NamedSharding(mesh, P()), "split by rows": NamedSharding(mesh, P("x"))}
    for name, place in places.items():
        tree = kernels(8, 512 * scale())
        sides = {"ours": ours(single(MUON)), "optax": peer(optax.contrib.muon(0.02))}
        compare(f"Muon, {name}", sides, functools.partial(filled, tree, 0, place), filled(tree, 1, place), 5)


def experts():
    """A scanned mixture of 16 experts, which are split over up to 4 devices."""
    mesh = jax.make_mesh((min(4, device_count()),), ("e",), (AxisType.Auto,))
    tree, place = shapes({"w": (27, 16, 128 * scale(), 256 * scale())}), NamedSharding(mesh, P(None, "e"))
    numbers = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=3)
    sides = {"ours": ours(single(MUON | {"muon_weight_dimension_numbers": numbers._asdict()}))}
    sides["optax"] = peer(optax.contrib.muon(0.02, muon_weight_dimension_numbers={"w": numbers}))
    compare("Muon on 27 layers of experts", sides, functools.partial(filled, tree, 0, place), filled(tree, 1, place), 5)


def language_model(width, depth, rows):
    graphdef, state = nnx.split(text.Transformer(nnx.Rngs(0), width, depth))
    batch = jnp.asarray(text.task(batch_size=rows).batch(0, slice(None)))
    return lambda: jax.tree.map(jnp.copy, state), lambda p, batch: text.loss(nnx.merge(graphdef, p), batch).value, batch


def our_whole_step(learner, loss):
    def step(carry, batch):
        *carry, report = learner.step(lambda params, batch, key: loss(params, batch), *carry, batch)
        return tuple(carry), report

    return lambda params: (params, learner.init(params)), step


def peer_whole_step(tx, loss, ema=False):
    init, update = peer(tx, ema)

    def step(carry, batch):
        value, grads = jax.value_and_grad(loss)(carry[0], batch)
        return update(carry, grads)[0], value

    return init, step


def microbatches():
    make, loss, batch = language_model(512 * scale(), 4, rows=4 * scale() ** 2)
    init, micro = peer_whole_step(optax.MultiSteps(optax.adamw(1e-3, eps=1e-4), 4), loss)

    def four(carry, batch):
        return jax.lax.scan(micro, carry, batch.reshape(-1, 4, batch.shape[1]).swapaxes(0, 1))

    sides = {"ours": our_whole_step(single(ADAMW, microbatches=4), loss), "optax": (init, four)}
    compare("4 microbatches, whole step", sides, make, batch, 11)


def accumulate():
    """A round is a whole group: seven calls that only add up, and one that updates."""
    tree, adam = model(), {"name": "adam", "learning_rate": 1e-3}
    sides = {"ours": ours(single(adam, accumulate=8)), "optax": peer(optax.MultiSteps(optax.adam(1e-3), 8))}
    sides["optax, skip_not_finite"] = peer(
        optax.MultiSteps(optax.adam(1e-3), 8, should_skip_update_fn=optax.skip_not_finite)
    )
    compare("8 calls of Adam under `accumulate: 8`", sides, lambda: filled(tree), filled(tree, 1), 15, calls=8)


def frozen():
    make, loss, batch = language_model(256 * scale(), 8, rows=8 * scale() ** 2)
    lower = r"embed/.*|position/.*|blocks/[0-5]/.*"
    learner = single(ADAMW, rules=[{"match": lower, "update": "none"}, {"learner": "all"}], clip_global_norm=1e3)

    def label(path, _):
        return (
            "frozen" if path[0].key in ("embed", "position") or (path[0].key == "blocks" and path[1].key < 6) else "top"
        )

    parts = {"frozen": optax.set_to_zero(), "top": optax.adamw(1e-3, eps=1e-4)}
    # The clip is too wide to bite: optax's would count the frozen gradients, and the results would differ.
    tx = optax.chain(optax.clip_by_global_norm(1e3), optax.partition(parts, lambda p: jax.tree.map_with_path(label, p)))
    sides = {"ours": our_whole_step(learner, loss), "optax": peer_whole_step(tx, loss)}
    compare("Lower 3/4 frozen, whole step", sides, make, batch, 11)


def text_task():
    make, loss, batch = language_model(96, 2, rows=16)
    learner = single(ADAMW, clip_global_norm=1, averages={"ema": {"decay": 0.999}})
    tx = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3, eps=1e-4)), 10**9)
    sides = {"ours": our_whole_step(learner, loss), "optax": peer_whole_step(tx, loss, ema=True)}
    compare("The text task, whole step, with clip, skip, AdamW and EMA", sides, make, batch, 101)


def checked():
    tree = model()
    for name, (arguments, make) in CHECKED.items():
        sides = {"ours": ours(single({"name": name, **arguments}))}
        sides["optax"] = peer(optax.apply_if_finite(make(**arguments), 10**9))
        compare(f"{name} with a skip", sides, lambda: filled(tree), filled(tree, 1), 15)


def dry_runs():
    """Optimizers that work leaf by leaf and get a dry run on every step, on a model that fits a CPU's cache."""
    tree = transformer(7, 256 * scale())
    for name in DRY_RUN.split():
        make = getattr(optax if hasattr(optax, name) else optax.contrib, name)
        sides = {"ours": ours(single({"name": name, "learning_rate": 1e-3}))}
        init, step = peer(optax.apply_if_finite(make(learning_rate=1e-3), 10**9))
        sides["optax"] = (lambda params, init=init: jax.tree.map(jnp.copy, init(params)), step)  # it may share buffers
        compare(f"{name} with a skip", sides, lambda: filled(tree), filled(tree, 1), 15, unchecked=["optax"])


def rounding():
    """optax rounds to the nearest, so the results differ."""
    tree = model()

    def halves(seed=0):
        return optax.tree.cast(filled(tree, seed), jnp.bfloat16)

    def optax_adamw(moments):
        adamw = optax.adamw(1e-3, eps=1e-4)

        def update(grads, state, params):
            updates, state = adamw.update(grads, state, params)
            return optax.tree.cast_like(updates, grads), state  # as `apply_if_finite` needs them

        return optax.GradientTransformation(lambda params: adamw.init(optax.tree.cast(params, moments)), update)

    for moments in ("float32", "bfloat16"):
        own, tx, bare = {"state_dtype": moments}, optax_adamw(moments), {"skip": {"nonfinite": False}}
        title = f"AdamW on bfloat16 weights, with {moments} moments"
        sides = {"ours": ours(single(ADAMW, own, **bare), metrics=False), "optax": peer(tx)}
        sides["ours, nearest"] = ours(single(ADAMW, own | {"rounding": "nearest"}, **bare), metrics=False)
        compare(title, sides, halves, halves(1), 41, list(sides))
        with_guards = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), tx), 10**9)
        sides = {"ours": ours(single(ADAMW, own, clip_global_norm=1)), "optax": peer(with_guards)}
        compare("The same with a clip and a skip", sides, halves, halves(1), 41, list(sides))


def few_bytes():
    tree = model()
    sides = {"ours": ours(single(ADAMW, FEW, clip_global_norm=1))}
    sides["master weights"] = ours(single(ADAMW, MASTER, clip_global_norm=1))

    def halves(seed=0):
        return optax.tree.cast(filled(tree, seed), jnp.bfloat16)

    compare("AdamW on bfloat16 weights, with int8 moments", sides, halves, halves(1), 21, ["master weights"])


def td3():
    batches = td3_batches(200)
    sides = {"ours": our_td3(), "optax": optax_td3(branch=True), "optax, with a select": optax_td3(branch=False)}
    sides["optax, with a skip"] = optax_td3(branch=True, skip=True)
    sides["optax, select and skip"] = optax_td3(branch=False, skip=True)
    sides["ours, without the skip"] = our_td3("skip.nonfinite=false")

    def scanned(side):
        init, step = side
        return init, lambda carry, batches: jax.lax.scan(step, carry, batches)

    def for_eight_seeds(side):
        init, step = scanned(side)
        return jax.vmap(init), jax.vmap(step, (0, None))

    def eight():
        return jax.tree.map(lambda *seeds: jnp.stack(seeds), *map(td3_networks, range(8)))

    alone = {name: scanned(side) for name, side in sides.items()}
    compare("200 steps of TD3 in `scan`, width 64", alone, td3_networks, batches, 101)
    compare("The same for 8 seeds under `vmap`", {n: for_eight_seeds(x) for n, x in sides.items()}, eight, batches, 11)


def time_to_compile(title, sides, rounds):
    """Each side gives an `(init, step)` pair and the tree of shapes to compile it for."""

    def build(side):
        jax.clear_caches()
        (init, step), tree = side()
        jax.jit(step, donate_argnums=0).lower(jax.eval_shape(init, tree), tree).compile()

    show(title, race({name: functools.partial(build, side) for name, side in sides.items()}, rounds))


def compilation(sizes=((19, 3),)):
    for layers, rounds in sizes:
        tree = transformer(layers, 32)
        sides = {"ours": lambda tree=tree: (ours(adam_groups(True)), tree)}
        sides["optax"] = lambda tree=tree: (peer(optax_adam_groups(True), ema=True), tree)
        time_to_compile(f"Trace and compile, {16 * layers + 1:,} leaves", sides, rounds)


def large_compilation():
    compilation([(187, 1)])


def stack_compilation():
    def side(optimizer, depth):
        block = transformer(1, 64)["blocks"]["0"]
        tree = {"blocks": jax.tree.map(lambda x: jax.ShapeDtypeStruct((depth, *x.shape), x.dtype), block)}
        config = {
            "stacks": [{"match": "blocks"}],
            "rules": [{"match": "blocks/[0-3]/.*", "update": "none"}, {"ndim": 2, "learner": "a"}, {"learner": "b"}],
            "learners": {"a": {"optimizer": optimizer}, "b": {"optimizer": ADAMW}},
            "lr_scales": [{"match": r"blocks/(?P<layer>\d+)/.*", "layer_decay": 0.99}],
            "averages": {"ema": {"decay": 0.999}},
        }
        return ours(learners.CompositeLearner(config)), tree

    for optimizer in (ADAMW, MUON):
        sides = {"ours": functools.partial(side, optimizer, 8), "80 layers": functools.partial(side, optimizer, 80)}
        time_to_compile(f"Trace and compile a stack of 8 layers, {optimizer['name']}", sides, 5)


def init():
    def cold(function, tree):
        jax.clear_caches()
        return function(tree)

    rates = iter(range(1, 100))  # a new config each time, so that no plan is found in a cache
    sides = {"ours": lambda tree: single(ADAMW | {"learning_rate": 1e-5 * next(rates)}).init({"params": tree})}
    sides["optax"] = optax.adamw(1e-3).init
    for layers in (19, 94, 187):
        tree = filled(transformer(layers, 8))
        calls = {name: functools.partial(cold, function, tree) for name, function in sides.items()}
        show(f"The first `init`, {16 * layers + 1:,} small leaves", race(calls, 7))


def planning():
    from learners.variables.binding import bind

    config, trees = adam_groups(True).config, {"ours": transformer(625, 8), "a tenth as many": transformer(62, 8)}
    show(
        "Planning 10,001 leaves", race({n: functools.partial(bind, config, {"params": t}) for n, t in trees.items()}, 5)
    )


def python_time():
    """Counts the CPU time of the calling thread alone, on leaves too small to matter."""
    learner = single(ADAMW, averages={"ema": {"decay": 0.999}}, skip={"nonfinite": False})
    models = [text.Transformer(nnx.Rngs(0), 32, 8) for _ in range(2)]
    grads = filled(nnx.state(models[0]))
    optimizer = learners.Optimizer(models[0], learner)
    theirs, ema = nnx.Optimizer(models[1], optax.adamw(1e-3, eps=1e-4), wrt=nnx.Param), nnx.EMA(models[1], 0.999)
    our_step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    their_step = nnx.jit(
        lambda model, optimizer, ema, grads: (optimizer.update(model, grads), ema.update(model), None)[-1]
    )
    calls = {
        "ours": lambda: our_step(models[0], optimizer, grads),
        "nnx": lambda: their_step(models[1], theirs, ema, grads),
    }
    race(calls, 2)
    assert_equal(*map(nnx.state, models))
    show("A step under nnx.jit, 117 small leaves", race(calls, 201, time.thread_time))

    tree, learner = transformer(8, 4), single(ADAMW, skip={"nonfinite": False})
    states = {"ours": learners.TrainState.create(apply_fn=None, variables={"params": filled(tree)}, learner=learner)}
    for name in ("flax", "flax, with grad_norm"):
        states[name] = TrainState.create(apply_fn=None, params=filled(tree), tx=optax.adamw(1e-3, eps=1e-4))
    grads = filled(tree, 1)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(name, state, grads):
        return state.apply_gradients(grads=grads), optax.tree.norm(grads) if name.endswith("grad_norm") else None

    def call(name):
        states[name], _ = step(name, states[name], grads)
        return states[name].step

    calls = {name: functools.partial(call, name) for name in states}
    race(calls, 2)
    assert_equal(states["ours"].params, states["flax"].params)
    show("A TrainState step, 129 small leaves", race(calls, 2001, time.thread_time))


def checkpoints():
    for layers in (2, 20):
        run, grads = trained(layers)
        size = f"Checkpoint of {sum(x.nbytes for x in jax.tree.leaves(run)) / 1e6:.0f} MB"
        parts = ("loop blocked", "until the next update is done", "save", "restore")
        seconds = {part: {"ours": [], "orbax": []} for part in parts}
        for index in range(8):
            for name in ("ours", "orbax")[:: (-1) ** index]:
                with tempfile.TemporaryDirectory() as root:
                    gc.collect()  # or one side may pay for the other's garbage
                    own, times = side(name, root, run), [time.perf_counter()]
                    own.save(run)
                    times.append(time.perf_counter())
                    run = jax.block_until_ready(update()(run, grads))
                    times.append(time.perf_counter())
                    own.wait()
                    times.append(time.perf_counter())
                    restore = race({name: own.restore}, 1)[name]
                for part, value in zip(parts, [*(x - times[0] for x in times[1:]), *restore], strict=True):
                    seconds[part][name].append(value)
        for part, sides in seconds.items():
            first = {name: f"first time {1e3 * values[0]:.0f} ms" for name, values in sides.items()}
            show(f"{size}: {part}", {name: values[1:] for name, values in sides.items()}, first)
        print(f"\n{size}: rise in host memory")
        with tempfile.TemporaryDirectory() as root:
            for name in ("ours", "orbax"):
                save, restore = (
                    peak_rise(one_call, name, root, layers, restoring) / 1e6 for restoring in (False, True)
                )
                print(f"  {name:<24}save {save:.0f} MB, restore {restore:.0f} MB")


MAIN = [guarded, plain, checked, rounding, few_bytes, muon, experts, microbatches, accumulate, frozen, text_task, td3]
ROWS = [*MAIN, dry_runs, compilation, stack_compilation, init, planning, python_time, checkpoints, many_steps]
ROWS += [loading, many_tensors, loop_cost]
ON_REQUEST = [large_compilation, few_bytes_text, few_bytes_gpt2, diloco, counts]

if __name__ == "__main__":
    by_name = {"main": MAIN} | {row.__name__: [row] for row in ROWS + ON_REQUEST}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"No such row: {', '.join(unknown)}. The rows: {', '.join(by_name)}.")
    print(f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for row in [row for name in sys.argv[1:] for row in by_name[name]] or ROWS:
        row()
