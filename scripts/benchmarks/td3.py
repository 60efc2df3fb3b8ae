"""One TD3 update (Fujimoto et al. 2018) under the `td3` recipe, and the same in plain optax, for the benchmark."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import learners

OBSERVATION, ACTION, WIDTH, ROWS = 17, 6, 64, 256
RATE, EPS = 1e-3, 1e-2  # a large eps keeps rounding noise out of the check that both sides agree


def td3_networks(seed=0):
    rng = np.random.default_rng(seed)

    def layers(*sizes):
        return [
            {"kernel": jnp.float32(rng.standard_normal((rows, columns)) / rows**0.5), "bias": jnp.zeros(columns)}
            for rows, columns in itertools.pairwise(sizes)
        ]

    critics = [layers(OBSERVATION + ACTION, WIDTH, WIDTH, 1) for _ in range(2)]
    return {"actor": layers(OBSERVATION, WIDTH, WIDTH, ACTION), "critic": critics}


def td3_batches(steps):
    rng = np.random.default_rng(0)
    sizes = {"observation": OBSERVATION, "action": ACTION, "reward": 1, "next": OBSERVATION}
    return {name: jnp.float32(rng.standard_normal((steps, ROWS, size))) for name, size in sizes.items()}


def mlp(layers, *inputs):
    x = jnp.concatenate(inputs, axis=-1)
    for layer in layers[:-1]:
        x = jnp.tanh(x @ layer["kernel"] + layer["bias"][None])
    return x @ layers[-1]["kernel"] + layers[-1]["bias"][None]


def critic_loss(critics, target, batch):
    action = jnp.tanh(mlp(target["actor"], batch["next"]))
    goal = batch["reward"] + 0.99 * jnp.minimum(*(mlp(each, batch["next"], action) for each in target["critic"]))
    return sum(jnp.mean((mlp(each, batch["observation"], batch["action"]) - goal) ** 2) for each in critics)


def actor_loss(actor, critics, batch):
    return -jnp.mean(mlp(critics[0], batch["observation"], jnp.tanh(mlp(actor, batch["observation"]))))


def our_td3(*overrides):
    overrides += tuple(f"learners.{name}.optimizer.eps={EPS}" for name in ("actor", "critic"))
    learner = learners.CompositeLearner(learners.load_config("td3", overrides))

    def step(carry, batch):
        variables, state = {"params": carry[0]}, carry[1]
        target = learner.eval_variables(variables, state, average="target")["params"]
        variables, state, critic = learner.step(
            lambda v, batch, _: critic_loss(v["params"]["critic"], target, batch),
            variables,
            state,
            batch,
            only="critic",
        )
        variables, state, _ = learner.step(
            lambda v, batch, _: actor_loss(v["params"]["actor"], v["params"]["critic"], batch),
            variables,
            state,
            batch,
            only="actor",
        )
        return (variables["params"], state), critic["loss"]

    return lambda params: (params, learner.init({"params": params})), step


def optax_td3(branch, skip=False):
    """The delayed update is behind a `cond`, or else computed on every step and selected."""
    tx = optax.adam(RATE, eps=EPS)
    tx = optax.apply_if_finite(tx, 10**9) if skip else tx

    def init(params):
        states = {name: tx.init(tree) for name, tree in params.items()}
        return params, states, jax.tree.map(jnp.copy, params), jnp.zeros((), jnp.int32)

    def descend(name, grads, params, states):
        updates, state = tx.update(grads, states[name])
        return params | {name: optax.apply_updates(params[name], updates)}, states | {name: state}

    def step(carry, batch):
        params, states, target, count = carry
        loss, grads = jax.value_and_grad(critic_loss)(params["critic"], target, batch)
        params, states = descend("critic", grads, params, states)

        def delayed(params, states, target):
            params, states = descend(
                "actor", jax.grad(actor_loss)(params["actor"], params["critic"], batch), params, states
            )
            return params, states, optax.incremental_update(params, target, 1 - 0.995)

        old, due = (params, states, target), count % 2 == 0
        new = (
            jax.lax.cond(due, delayed, lambda *same: same, *old)
            if branch
            else optax.tree.where(due, delayed(*old), old)
        )
        return (*new, count + 1), loss

    return init, step
