"""The sides of the benchmark's `checkpoints` row."""

import functools
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

import learners
from scripts.benchmarks.workloads import adam_groups, filled, transformer


class Side(NamedTuple):
    save: Any
    wait: Any
    restore: Any


@functools.cache
def update():
    return jax.jit(lambda run, grads: adam_groups(True).update(*run, grads)[:2], donate_argnums=0)


def trained(layers):
    """Variables and a state without zeros, which would compress, and gradients for more steps."""
    variables = {"params": filled(transformer(layers, 512))}
    grads = filled(variables["params"], 1)
    return jax.block_until_ready(update()((variables, adam_groups(True).init(variables)), grads)), grads


def side(name, root, like):
    """Each function takes `(variables, state)`, or gives it."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
    if name == "ours":
        ours = learners.Checkpointer(f"{root}/ours", adam_groups(True))
        return Side(lambda run: ours.save(*run), ours.close, lambda: vars(ours.restore(shapes[0])))

    def flat(run):
        return {str(index): x for index, x in enumerate(jax.tree.leaves(run))}

    orbax, path = ocp.StandardCheckpointer(), f"{root}/orbax"
    return Side(
        lambda run: orbax.save(path, flat(run)), orbax.wait_until_finished, lambda: orbax.restore(path, flat(shapes))
    )


def one_call(name, root, layers, restoring):
    """One save, or one restore of what that saved, for `peak_rise`."""
    run, _ = trained(layers)
    own = side(name, root, run)
    return lambda: own.restore() if restoring else (own.save(run), own.wait())
