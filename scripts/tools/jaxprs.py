"""Prints a fingerprint of many traced steps, to show that a refactoring has left them the same.

    python -m scripts.tools.jaxprs > before.txt
    python -m scripts.tools.jaxprs | diff before.txt -

A fingerprint covers how each result is computed from the arguments: every primitive, with its parameters, constants and
types. It ignores names, the order of independent equations, work whose result nothing reads, and `& True`.
"""

import functools
import hashlib
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from learners.config import files
from tests.support import random_runs
from tests.support.recipe_models import model_for

RANDOM_CONFIGS = 24


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def digest_of_constant(value):
    if jnp.issubdtype(jnp.result_type(value), jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return digest(np.asarray(value).tobytes())


TRUE = digest_of_constant(True)


def digests_of_results(jaxpr, arguments):
    """Returns a digest for each result of a jaxpr, and a last one for its side effects."""
    constants = [digest_of_constant(constant) for constant in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom):
        return digest_of_constant(atom.val) if isinstance(atom, Literal) else known[atom]

    effects = []
    for equation in jaxpr.eqns:
        *results, effect = digests_of_equation(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
        if equation.effects and not equation.outvars:
            effects.append(effect)
    return [*map(read, jaxpr.outvars), digest(effects)]


def digests_of_equation(equation, operands):
    name = equation.primitive.name
    params = equation.params
    if name == "and" and TRUE in operands:
        other = operands[1 - operands.index(TRUE)]
        return [other, other]
    # A body sees the digests of its operands, so the order in which it has closed over them does not matter.
    if name == "jit":
        return digests_of_results(params["jaxpr"], operands)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return [digest(name, result) for result in digests_of_results(params["call_jaxpr"], operands)]
    if name == "cond":
        branches = [digests_of_results(branch, operands[1:]) for branch in params["branches"]]
        return [digest(name, operands[0], results) for results in zip(*branches, strict=True)]
    if name == "while":
        first_carried = params["cond_nconsts"] + params["body_nconsts"]
        carry = [digest(index, operand) for index, operand in enumerate(operands[first_carried:])]
        condition = digests_of_results(params["cond_jaxpr"], operands[: params["cond_nconsts"]] + carry)
        body = digests_of_results(params["body_jaxpr"], operands[params["cond_nconsts"] : first_carried] + carry)
        whole = digest(name, condition, body)
    elif name in ("scan", "shard_map"):
        body = digests_of_results(params["jaxpr"], [digest(name, operand) for operand in operands])
        whole = digest(name, params.get("length"), body)
    else:
        whole = digest(name, operands, re.sub(r" at (0x\w+|\S+\.py:\d+)", "", str(sorted(params.items()))))
    return [*(digest(whole, index, str(result.aval)) for index, result in enumerate(equation.outvars)), whole]


def fingerprint(function, *arguments):
    jaxpr = jax.make_jaxpr(function)(*arguments)
    return digest(digests_of_results(jaxpr, [digest(index) for index in range(len(jaxpr.in_avals))]))


def recipes():
    for path in sorted(files.RECIPES.glob("*.yaml")):
        learner = learners.CompositeLearner(path.stem)
        variables, loss_fn = model_for(path.stem)
        step = functools.partial(learner.step, loss_fn)
        yield f"recipe {path.stem}", fingerprint(step, variables, learner.init(variables), jnp.ones((8, 4)))


def random_configs():
    params = {path: jnp.ones(shape) for path, shape in random_runs.SHAPES.items()}
    variables = {"params": params}
    for seed in range(RANDOM_CONFIGS):
        learner = learners.CompositeLearner(random_runs.draw_config(random.Random(seed)))
        only = "x" if seed % 3 == 0 else None
        keywords = {"state_updates": {"params": {"c": 1.0}}, "inputs": {"u": 0.7}, "weight": 2.0, "flush": True}

        def update(variables, state, grads, keywords, learner=learner, only=only):
            return learner.update(variables, state, grads, only=only, **keywords)

        yield f"random {seed}", fingerprint(update, variables, learner.init(variables), params, keywords)


def learner_with(name="adam", own=None, **config):
    options = {"optimizer": {"name": name, "learning_rate": 0.1}, **(own or {})}
    return learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": options}, **config})


def stacked_model(width):
    """Returns variables and a batch."""
    params = {"layers": {"kernel": jnp.zeros((3, width, width))}, "head": {"kernel": jnp.zeros((width, width))}}
    return {"params": params, "batch_stats": {"mean": jnp.zeros(width)}}, jnp.zeros((8, width))


def bare_loss(variables, x, key):
    params = variables["params"]
    x, _ = jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), None), x, params["layers"]["kernel"])
    return jnp.mean((x @ params["head"]["kernel"]) ** 2)


def full_loss(variables, x, key):
    state_updates = {"batch_stats": {"mean": x.mean(0)}}
    return learners.Loss(bare_loss(variables, x, key), state_updates=state_updates, weight=jnp.sum(x > 0))


def halve_the_head(variables, aux):
    return {"params": {"head": {"kernel": variables["params"]["head"]["kernel"] / 2}}}


def features():
    """What neither the recipes nor the random configs use, on a model that is small and on one that is large."""
    common = {"stacks": [{"match": "layers"}], "averages": {"ema": {"decay": 0.9}}}
    guards = {"max_norm": 10, "spike": True}
    all_norms = {"update_norm": True, "param_norm": True, "per_leaf": True}
    lookahead = {"lookahead": {"period": 2}}
    configs = {
        "microbatches": {"microbatches": 2, "metrics": all_norms},
        "accumulate": {"accumulate": 2, "skip": guards, "own": lookahead},
        "sam and loss scale": {"sam": {"rho": 0.1}, "loss_scale": "dynamic"},
        "int8": {"own": {"state_dtype": "int8"}},
        "offload": {"name": "yogi", "own": {"offload": True}},
        "phase": {"name": "prodigy", "own": {"period": 2}},
        "muon": {"name": "muon"},
        "soap": {"name": "soap"},
        "kfac": {"name": "sgd", "own": {"kfac": True}},
        "schedule-free": {"name": "schedule_free_adamw"},
    }
    for width in (4, 2048):
        variables, batch = stacked_model(width)
        for title, config in configs.items():
            learner = learner_with(**common | config)
            step = functools.partial(learner.step, full_loss, after_update=halve_the_head)
            yield f"{title}, width {width}", fingerprint(step, variables, learner.init(variables), batch)

        for reuse in (False, True):
            learner = learner_with("lbfgs", {"reuse_gradient": reuse})
            step = functools.partial(learner.step, bare_loss)
            yield f"lbfgs, {reuse=}, width {width}", fingerprint(step, variables, learner.init(variables), batch)

        params = variables["params"]
        for accumulate in (1, 2):
            tx = learner_with(accumulate=accumulate).as_optax()
            opt_state = jax.eval_shape(tx.init, params)
            yield f"as_optax, {accumulate=}, width {width}", fingerprint(tx.update, params, opt_state, params)


def several_devices():
    variables, batch = stacked_model(4)

    diloco = {"lookahead": {"period": 2, "axis_name": "data"}}
    replicas = {
        "replicas": (learner_with(microbatches=2), "data"),
        "replicas that accumulate": (learner_with(accumulate=2, skip={"max_norm": 10}), "data"),
        "diloco": (learner_with("yogi", diloco), ()),
    }
    for title, (learner, axis_name) in replicas.items():
        step = functools.partial(learner.step, full_loss, axis_name=axis_name)
        arguments = jax.tree.map(lambda x: jnp.stack([x] * 4), (variables, learner.init(variables), batch))
        yield title, fingerprint(jax.pmap(step, "data"), *arguments)

    for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("data",), (axis_type,))
        replicated = jax.device_put(variables, NamedSharding(mesh, P()))
        learner = learner_with(sharding={"state_axes": ["data"]})
        arguments = replicated, learner.init(replicated), replicated["params"]
        yield f"ZeRO-1, {axis_type.name}", fingerprint(learner.update, *arguments)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    for cases in (recipes, random_configs, features, several_devices):
        for name, value in cases():
            print(value, name, flush=True)


if __name__ == "__main__":
    main()
