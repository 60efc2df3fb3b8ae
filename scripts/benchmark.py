"""Times this library beside hand-written optax: python -m scripts.benchmark [ROW ...]

Both sides run interleaved in one process with their buffers donated, after their results are checked equal.
Times are medians, with the quartiles in brackets. The `tpu` rows need the `tpu` extra, and compile only.
"""

import dataclasses
import functools
import gc
import itertools
import os
import sys
import tempfile
import time

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from learners.cli.tasks import text
from learners.jobs import compiler as tpu
from scripts.checkpoints import one_call, side, trained, update
from scripts.few_bytes import FEW, MASTER, few_bytes_gpt2, few_bytes_text, tpu_smallest_slice
from scripts.loading import loading, many_tensors
from scripts.many_steps import many_steps
from scripts.memory import peak_rise
from scripts.td3 import optax_td3, our_td3, td3_batches, td3_networks
from scripts.workloads import (
    adam_groups,
    filled,
    kernels,
    optax_adam_groups,
    ours,
    peer,
    scanned_llama,
    shapes,
    single,
    transformer,
    upper_quarter,
)

jax.config.update("jax_num_cpu_devices", 8)
MUON = {"name": "muon", "learning_rate": 0.02}
ADAMW = {"name": "adamw", "learning_rate": 1e-3, "eps": 1e-4}  # a large eps keeps rounding noise out of the check


def race(calls, rounds, clock=time.perf_counter):
    """Seconds for each call in each round."""
    seconds = {name: [] for name in calls}
    for index in range(rounds):
        for name in list(calls)[:: (-1) ** index]:
            start = clock()
            jax.block_until_ready(calls[name]())
            seconds[name].append(clock() - start)
    return seconds


def show(title, seconds, notes=None):
    print(f"\n{title}")
    for name, values in seconds.items():
        low, median, high = 1e3 * np.percentile(values, [25, 50, 75])
        ratio = np.median(values) / np.median(seconds["ours"])
        print(
            f"  {name:<24}{median:9.2f} ms [{low:.2f}, {high:.2f}]  {ratio:5.2f}x ours  {(notes or {}).get(name, '')}"
        )


def assert_equal(a, b):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, atol=2e-5, rtol=1e-4)


def compare(title, sides, make_params, inputs, rounds=21, unchecked=(), calls=1):
    """Each side is an `(init, step)` pair from `workloads`."""
    carries, programs, notes = {}, {}, {}
    for name, (init, step) in sides.items():
        carries[name] = init(make_params())
        programs[name] = jax.jit(step, donate_argnums=0)

    def call(name):
        for _ in range(calls):
            carries[name], report = programs[name](carries[name], inputs)
        return carries[name], report

    for name in sides:
        call(name), call(name)
        if name not in unchecked:
            assert_equal(carries[name][0], carries["ours"][0])
        memory = programs[name].lower(carries[name], inputs).compile().memory_analysis()
        notes[name] = f"temporaries {memory.temp_size_in_bytes / 1e6:.1f} MB, "
        notes[name] += f"peak {(memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e6:.1f} MB"
    show(title, race({name: functools.partial(call, name) for name in sides}, rounds), notes)


def guarded():
    def stream(carry, grads):  # reads and writes the same arrays as the update, with next to no arithmetic
        return tuple(jax.tree.map(jnp.add, tree, grads) for tree in carry), None

    tree = transformer(8, 512)
    sides = {"ours": ours(adam_groups(True)), "optax": peer(optax_adam_groups(True), ema=True)}
    sides["streaming"] = (lambda params: tuple(jax.tree.map(jnp.copy, params) for _ in range(4)), stream)
    compare("Clip, skip, Adam groups and EMA; 27M", sides, lambda: filled(tree), filled(tree, 1), 41, ["streaming"])


def plain():
    tree, learner = transformer(8, 512), adam_groups(False)
    sides = {"ours": ours(learner, metrics=False), "optax": peer(optax_adam_groups(False))}
    sides["ours, reading grad_norm"] = ours(learner)
    compare("No clip, skip or average; 27M", sides, lambda: filled(tree), filled(tree, 1), 61)


def muon():
    """The kernels of 8 transformer blocks: four square ones and two of 4:1 in each."""
    mesh = jax.make_mesh((min(8, jax.device_count()),), ("x",), (AxisType.Auto,))
    places = {"replicated": NamedSharding(mesh, P()), "split by rows": NamedSharding(mesh, P("x")), "one device": None}
    for width, (name, place) in itertools.product((256, 512), places.items()):
        tree = kernels(8, width)
        sides = {"ours": ours(single(MUON)), "optax": peer(optax.contrib.muon(0.02))}
        make = functools.partial(filled, tree, 0, place)
        compare(
            f"Muon, 8 blocks of width {width}, {name}", sides, make, filled(tree, 1, place), 11 if width == 256 else 5
        )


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
    make, loss, batch = language_model(512, 4, rows=4)
    init, micro = peer_whole_step(optax.MultiSteps(optax.adamw(1e-3, eps=1e-4), 4), loss)

    def four(carry, batch):
        return jax.lax.scan(micro, carry, batch[:, None])

    sides = {"ours": our_whole_step(single(ADAMW, microbatches=4), loss), "optax": (init, four)}
    compare("4 microbatches, whole step; 13M", sides, make, batch, 11)


def accumulate():
    """A round is a whole group: seven calls that only add up, and one that updates."""
    tree, adam = transformer(8, 512), {"name": "adam", "learning_rate": 1e-3}
    sides = {"ours": ours(single(adam, accumulate=8)), "optax": peer(optax.MultiSteps(optax.adam(1e-3), 8))}
    sides["optax, skip_not_finite"] = peer(
        optax.MultiSteps(optax.adam(1e-3), 8, should_skip_update_fn=optax.skip_not_finite)
    )
    compare("8 calls of Adam under `accumulate: 8`; 27M", sides, lambda: filled(tree), filled(tree, 1), 15, calls=8)


def frozen():
    make, loss, batch = language_model(256, 8, rows=8)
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
    compare("Lower 3/4 frozen, whole step; 6M", sides, make, batch, 11)


def text_task():
    make, loss, batch = language_model(96, 2, rows=16)
    learner = single(ADAMW, clip_global_norm=1, averages={"ema": {"decay": 0.999}})
    tx = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3, eps=1e-4)), 10**9)
    sides = {"ours": our_whole_step(learner, loss), "optax": peer_whole_step(tx, loss, ema=True)}
    compare("The text task, whole step, with clip, skip, AdamW and EMA", sides, make, batch, 101)


def checked():
    """The same AdamW, once with an `eps` so small that its results are checked."""
    tree, guards = transformer(8, 512), {"clip_global_norm": 1, "averages": {"ema": {"decay": 0.999}}}
    sides = {"ours": ours(single(ADAMW | {"eps": 1e-19}, **guards))}
    sides["ours, checked"] = ours(single(ADAMW | {"eps": 1e-21}, **guards))
    compare("Checking the results of AdamW with an EMA; 27M", sides, lambda: filled(tree), filled(tree, 1), 41)


def rounding():
    """optax rounds to the nearest, so the results differ."""
    tree = transformer(8, 512)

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
        title = f"AdamW on bfloat16 weights, with {moments} moments; 27M"
        sides = {"ours": ours(single(ADAMW, own, **bare), metrics=False), "optax": peer(tx)}
        sides["ours, nearest"] = ours(single(ADAMW, own | {"rounding": "nearest"}, **bare), metrics=False)
        compare(title, sides, halves, halves(1), 41, list(sides))
        with_guards = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(1), tx), 10**9)
        sides = {"ours": ours(single(ADAMW, own, clip_global_norm=1)), "optax": peer(with_guards)}
        compare("The same with a clip and a skip", sides, halves, halves(1), 41, list(sides))


def few_bytes():
    tree = transformer(8, 512)
    sides = {"ours": ours(single(ADAMW, FEW, clip_global_norm=1))}
    sides["master weights"] = ours(single(ADAMW, MASTER, clip_global_norm=1))

    def halves(seed=0):
        return optax.tree.cast(filled(tree, seed), jnp.bfloat16)

    compare("AdamW on bfloat16 weights, with int8 moments; 27M", sides, halves, halves(1), 21, ["master weights"])


def td3():
    batches = td3_batches(200)
    sides = {"ours": our_td3(), "optax": optax_td3(branch=True), "optax, with a select": optax_td3(branch=False)}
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


def compile_for_tpu(title, topology, sides, tree, spec):
    chips = tpu.devices(topology)
    mesh = jax.make_mesh((len(chips),), ("x",), (AxisType.Auto,), devices=chips)

    def placed(x):
        sharding = NamedSharding(mesh, spec if x.ndim == 2 and x.shape[0] >= len(chips) else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    print(f"\n{title}; {topology}, the compiler's estimates")
    tree = jax.tree.map(placed, tree)
    for name, (init, step) in sides.items():
        carry = init(tree) if name == "ours" else jax.tree.map(placed, jax.eval_shape(init, tree))
        compiled = jax.jit(step, donate_argnums=0).lower(carry, tree).compile()
        hlo, temporaries = compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes
        cycles = tpu.estimated_cycles(hlo, trips=5)  # the only loop is Newton-Schulz
        counts = {kind: found.count for kind, found in tpu.collectives(hlo).items()}
        print(f"  {name:<8}{cycles / 1e6:8.2f}M cycles, temporaries {temporaries / 1e6:.1f} MB, {counts}")


def tpu_guarded():
    sides = {"ours": ours(adam_groups(True)), "optax": peer(optax_adam_groups(True), ema=True)}
    compile_for_tpu("Clip, skip, Adam groups and EMA; 840M", "v5e:2x4", sides, transformer(16, 2048), P("x"))


def tpu_checked():
    for name, eps in (("unchecked", 1e-19), ("checked", 1e-21)):
        sides = {"ours": ours(single(ADAMW | {"eps": eps}, clip_global_norm=1, averages={"ema": {"decay": 0.999}}))}
        compile_for_tpu(f"AdamW and EMA, {name}; 840M", "v5e:2x4", sides, transformer(16, 2048), P("x"))


def tpu_muon():
    for topology, count in (("v5e:2x4", 32), ("v5e:16x16", 32), ("v5e:16x16", 128)):
        tree = shapes({str(index): (2048, 2048) for index in range(count)})
        for name, spec in (("replicated", P()), ("split by rows", P("x"))):
            sides = {
                "ours": ours(single(MUON, skip={"nonfinite": False}), False),
                "optax": peer(optax.contrib.muon(0.02)),
            }
            compile_for_tpu(f"Muon, {count} x 2048², {name}", topology, sides, tree, spec)


def tpu_decompositions():
    print("\nCompiling a whole step of a transformer with factors of 1,024 and 4,096 rows for v5e:2x4")
    task = dataclasses.replace(text.task(), init=lambda key: text.Transformer(nnx.Rngs(key), 1024, 4))
    rules = [{"match": "blocks/.*/kernel", "learner": "all"}, {"update": "none"}]
    with_biases = [{"match": "blocks/.*/(kernel|bias)", "learner": "all"}, {"update": "none"}]
    sides = {
        "SOAP": single({"name": "soap", "learning_rate": 1e-3}, rules=rules),
        "K-FAC": single({"name": "sgd", "learning_rate": 0.1}, {"kfac": {"max_factor_size": 4097}}, rules=with_biases),
    }
    for name, learner in sides.items():
        start = time.process_time()
        learners.fit(learner.config, task, tpu="v5e:2x4")
        print(f"  {name:<8}{time.process_time() - start:.0f} CPU seconds")


def tpu_stacks():
    print("\nAdamW on the upper quarter of a scanned Llama-shaped 7B; v5e:2x4, the compiler's estimates")
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=tpu.devices("v5e:2x4"))
    for name, axis, split in (("axis 0", 0, 1), ("axis 1", 1, 0), ("split by layer", 0, 0)):
        (init, step), tree = upper_quarter(axis), scanned_llama("7B", mesh, axis, split)
        carry = init(tree)
        compiled = jax.jit(step, donate_argnums=0).lower(carry, tree).compile()
        state, whole = (sum(x.size for x in jax.tree.leaves(each)) for each in (carry[1], tree))
        print(
            f"  {name:<16}{state / (2 * whole):.3f} of the state, "
            f"temporaries {compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB, "
            f"largest leaf {max(x.size for x in jax.tree.leaves(tree)) * 4 / 8e6:.0f} MB a chip, "
            f"{tpu.estimated_cycles(compiled.as_text()) / 1e6:.1f}M cycles"
        )


def tpu_few_bytes():
    print("\nAdamW on the bfloat16 stacks of a Llama-shaped 7B; v5e:2x4, the compiler's estimates")
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,), devices=tpu.devices("v5e:2x4"))
    tree = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), scanned_llama("7B", mesh))
    count = sum(x.size for x in jax.tree.leaves(tree)) / 8
    for name, options in {"master weights": MASTER, "bfloat16": FEW | {"state_dtype": "bfloat16"}, "int8": FEW}.items():
        init, step = ours(single(ADAMW, options, stacks=[{"match": "blocks"}], clip_global_norm=1))
        compiled = jax.jit(step, donate_argnums=0).lower(init(tree), tree).compile()
        memory = compiled.memory_analysis()
        print(
            f"  {name:<16}{memory.argument_size_in_bytes / count:.3f} bytes a parameter, "
            f"temporaries {memory.temp_size_in_bytes / count:.3f}, "
            f"{tpu.estimated_cycles(compiled.as_text()) / 1e6:.1f}M cycles"
        )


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


ROWS = [
    guarded,
    plain,
    muon,
    microbatches,
    accumulate,
    frozen,
    text_task,
    checked,
    rounding,
    few_bytes,
    td3,
    compilation,
    stack_compilation,
    init,
    planning,
    python_time,
    checkpoints,
    many_steps,
    loading,
    many_tensors,
]
ON_REQUEST = [large_compilation, few_bytes_text, few_bytes_gpt2]
ON_REQUEST += [tpu_guarded, tpu_checked, tpu_muon, tpu_decompositions, tpu_stacks, tpu_few_bytes, tpu_smallest_slice]

if __name__ == "__main__":
    by_name = {row.__name__: row for row in ROWS + ON_REQUEST}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"No such row: {', '.join(unknown)}. The rows: {', '.join(by_name)}.")
    print(f"jax {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    for row in [by_name[name] for name in sys.argv[1:]] or ROWS:
        row()
