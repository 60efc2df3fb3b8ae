"""How the benchmarks time things. Times are medians, with the quartiles in brackets."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np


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
        ratio, note = np.median(values) / np.median(seconds["ours"]), (notes or {}).get(name, "")
        print(f"  {name:<24}{median:9.2f} ms [{low:.2f}, {high:.2f}]  {ratio:5.2f}x ours  {note}", flush=True)


def assert_equal(a, b):
    atol = 2e-5 if jax.default_backend() == "cpu" else 2e-4  # an accelerator rounds the factors of a product
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        if not jnp.allclose(x, y, atol=atol, rtol=1e-4):  # on the device, since a host takes seconds for each leaf
            np.testing.assert_allclose(x, y, atol=atol, rtol=1e-4)


def compare(title, sides, make_params, inputs, rounds=21, unchecked=(), calls=1):
    """Runs the sides in turns, with their buffers donated, after checking that their results are equal.

    Each is an `(init, step)` pair from `workloads`.
    """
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
    count = sum(x.size for x in jax.tree.leaves(carries["ours"][0]))
    seconds = race({name: functools.partial(call, name) for name in sides}, rounds)
    show(f"{title}; {count / 1e6:.3g}M parameters", seconds, notes)
