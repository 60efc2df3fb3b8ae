"""Shows that a `Watchdog` leaves healthy runs alone, though their losses rise, swing or jump.

python -m scripts.benchmarks.healthy_runs tuning     # the runs that its thresholds were chosen on
python -m scripts.benchmarks.healthy_runs held-out   # other settings, with seeds that it was not tuned on

Each run is a small real training. A watchdog changes nothing before its first alarm, so it reads the metrics later.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import learners

Metrics = dict[str, jax.Array]
Run = Callable[[jax.Array], Metrics]
"""Trains from a PRNG key, and returns the metrics of all its steps."""


def init_mlp(rng: jax.Array, *sizes: int) -> dict[str, Any]:
    layers = {}
    for index, layer_rng in enumerate(jax.random.split(rng, len(sizes) - 1)):
        kernel = jax.nn.initializers.lecun_normal()(layer_rng, sizes[index : index + 2])
        layers[f"layer_{index}"] = {"kernel": kernel, "bias": jnp.zeros(sizes[index + 1])}
    return layers


def mlp(layers: dict[str, Any], x: jax.Array) -> jax.Array:
    *hidden_layers, head = layers.values()
    for layer in hidden_layers:
        x = jax.nn.gelu(x @ layer["kernel"] + layer["bias"])
    return x @ head["kernel"] + head["bias"]


def adam(learning_rate: Any) -> learners.CompositeLearner:
    optimizer = {"name": "adam", "learning_rate": learning_rate}
    return learners.CompositeLearner({"rules": [{"learner": "all"}], "learners": {"all": {"optimizer": optimizer}}})


def fit(learner: learners.CompositeLearner, loss_fn: Callable, params: Any, rng: jax.Array, steps: int) -> Metrics:
    """Minimises `loss_fn(params, step, rng)`, which draws its own batch."""

    def train_step(carry: Any, step: jax.Array) -> tuple[Any, Metrics]:
        step_rng = jax.random.fold_in(rng, step)
        variables, state, metrics = learner.step(lambda x, *_: loss_fn(x["params"], step, step_rng), *carry)
        return (variables, state), metrics

    variables = {"params": params}
    return jax.lax.scan(train_step, (variables, learner.init(variables)), jnp.arange(steps))[1]


def ramp(step: jax.Array, start: int, length: int) -> jax.Array:
    return jnp.clip((step - start) / length, 0, 1)


def sample_digits(rng: jax.Array, batch_size: int, classes: jax.Array | int = 10) -> tuple[jax.Array, jax.Array]:
    """Draws images, and their labels, from the first so many classes."""
    digits = load_digits()
    images = jnp.asarray(digits.data / 16)
    labels = jnp.asarray(digits.target)
    is_allowed = labels < classes
    rows = jax.random.choice(rng, len(labels), (batch_size,), p=is_allowed / is_allowed.sum())
    return images[rows], labels[rows]


def sample_ring(rng: jax.Array, batch_size: int) -> jax.Array:
    """Draws points from eight Gaussians on a circle."""
    mode_rng, noise_rng = jax.random.split(rng)
    angles = jax.random.randint(mode_rng, (batch_size,), 0, 8) * jnp.pi / 4
    centres = 2 * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    return centres + 0.1 * jax.random.normal(noise_rng, centres.shape)


def cross_entropy(params: Any, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(mlp(params, images), labels).mean()


def vae(rng: jax.Array, start: int, length: int, kl_weight: float = 1, batch_size: int = 64) -> Metrics:
    """A VAE of digits, whose KL weight warms up from 0."""

    def loss_fn(params: Any, step: jax.Array, rng: jax.Array) -> jax.Array:
        data_rng, noise_rng = jax.random.split(rng)
        images, _ = sample_digits(data_rng, batch_size)
        mean, log_variance = jnp.split(mlp(params["encoder"], images), 2, axis=-1)
        latents = mean + jnp.exp(log_variance / 2) * jax.random.normal(noise_rng, mean.shape)
        reconstruction = optax.sigmoid_binary_cross_entropy(mlp(params["decoder"], latents), images)
        kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1) / 2
        return jnp.mean(reconstruction.sum(-1) + kl_weight * ramp(step, start, length) * kl.sum(-1))

    encoder_rng, decoder_rng, rng = jax.random.split(rng, 3)
    params = {"encoder": init_mlp(encoder_rng, 64, 64, 16), "decoder": init_mlp(decoder_rng, 8, 64, 64)}
    return fit(adam(3e-3), loss_fn, params, rng, steps=1500)


def noisy_labels(rng: jax.Array, start: int, length: int, batch_size: int = 64) -> Metrics:
    """A curriculum in which the share of random labels grows from 0 to 0.8."""

    def loss_fn(params: Any, step: jax.Array, rng: jax.Array) -> jax.Array:
        data_rng, choice_rng, label_rng = jax.random.split(rng, 3)
        images, labels = sample_digits(data_rng, batch_size)
        is_random = jax.random.bernoulli(choice_rng, 0.8 * ramp(step, start, length), labels.shape)
        random_labels = jax.random.randint(label_rng, labels.shape, 0, 10)
        return cross_entropy(params, images, jnp.where(is_random, random_labels, labels))

    init_rng, rng = jax.random.split(rng)
    return fit(adam(3e-3), loss_fn, init_mlp(init_rng, 64, 64, 10), rng, steps=start + length + 200)


def more_classes(rng: jax.Array, first: int, period: int) -> Metrics:
    """A curriculum in stages, each of which adds a class of digits at once."""

    def loss_fn(params: Any, step: jax.Array, rng: jax.Array) -> jax.Array:
        return cross_entropy(params, *sample_digits(rng, 64, classes=first + step // period))

    init_rng, rng = jax.random.split(rng)
    return fit(adam(3e-3), loss_fn, init_mlp(init_rng, 64, 64, 10), rng, steps=(11 - first) * period)


def warm_restarts(rng: jax.Array, peak: float, period: int, batch_size: int = 64) -> Metrics:
    """An autoencoder of digits, whose rate leaps back to its peak after each of four cosines."""

    def loss_fn(params: Any, step: jax.Array, rng: jax.Array) -> jax.Array:
        images, _ = sample_digits(rng, batch_size)
        return jnp.mean((mlp(params, images) - images) ** 2)

    cosine = {"init_value": peak, "peak_value": peak, "warmup_steps": 0, "decay_steps": period}
    learner = adam({"name": "sgdr_schedule", "cosine_kwargs": [cosine] * 4})
    init_rng, rng = jax.random.split(rng)
    return fit(learner, loss_fn, init_mlp(init_rng, 64, 64, 32, 64), rng, steps=4 * period)


def flow_matching(rng: jax.Array, batch_size: int) -> Metrics:
    def loss_fn(params: Any, step: jax.Array, rng: jax.Array) -> jax.Array:
        data_rng, noise_rng, time_rng = jax.random.split(rng, 3)
        points = sample_ring(data_rng, batch_size)
        noise = jax.random.normal(noise_rng, points.shape)
        time = jax.random.uniform(time_rng, (batch_size, 1))
        between = (1 - time) * noise + time * points
        velocity = mlp(params, jnp.concatenate([between, time], axis=-1))
        return jnp.mean((velocity - (points - noise)) ** 2)

    init_rng, rng = jax.random.split(rng)
    return fit(adam(3e-3), loss_fn, init_mlp(init_rng, 3, 64, 64, 2), rng, steps=1500)


def grpo(rng: jax.Array, kl_weight: float, frozen_steps: int = 0, prompts: int = 16) -> Metrics:
    """A policy learns to count on from its prompt. The loss is its KL term, so it rises from 0 as the policy learns."""
    vocabulary = 8
    group_size = 8
    length = 4
    init_rng, rng = jax.random.split(rng)
    reference = init_mlp(init_rng, vocabulary, 32, length * vocabulary)

    def log_policy(params: Any, prompt: jax.Array) -> jax.Array:
        logits = mlp(params, jax.nn.one_hot(prompt, vocabulary))
        return jax.nn.log_softmax(logits.reshape(prompts, length, vocabulary))

    def loss_fn(params: Any, step: jax.Array, rng: jax.Array) -> jax.Array:
        prompt_rng, answer_rng = jax.random.split(rng)
        prompt = jax.random.randint(prompt_rng, (prompts,), 0, vocabulary)
        logits = log_policy(params, prompt)
        answers = jax.random.categorical(answer_rng, logits, shape=(group_size, prompts, length))
        rewards = jnp.mean(answers == (prompt[:, None] + jnp.arange(length)) % vocabulary, axis=-1)
        advantages = (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)

        is_chosen = jax.nn.one_hot(answers, vocabulary)
        log_probs = jnp.sum(is_chosen * logits, axis=-1)
        log_ratio = jnp.sum(is_chosen * log_policy(reference, prompt), axis=-1) - log_probs
        kl = jnp.exp(log_ratio) - log_ratio - 1
        # Less 1, which changes no gradient and leaves no rounding error in a loss of 0.
        ratio = jnp.exp(log_probs - jax.lax.stop_gradient(log_probs)) - 1
        return jnp.mean(kl_weight * kl - ratio * advantages[..., None])

    rate = {"name": "linear_schedule", "init_value": 0, "end_value": 3e-3, "transition_steps": 20}
    return fit(adam(rate | {"transition_begin": frozen_steps}), loss_fn, reference, rng, steps=800)


def cart_pole(state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the next state of the classic control task, and whether its episode has ended."""
    _, speed, angle, spin = state
    push = (20 * action - 10 + 0.05 * spin**2 * jnp.sin(angle)) / 1.1
    spin_change = (9.8 * jnp.sin(angle) - jnp.cos(angle) * push) / (2 / 3 - jnp.cos(angle) ** 2 / 22)
    speed_change = push - spin_change * jnp.cos(angle) / 22
    state += 0.02 * jnp.stack([speed, speed_change, spin, spin_change])
    return state, (jnp.abs(state[0]) > 2.4) | (jnp.abs(state[2]) > 0.21)


def collect_rollout(params: Any, states: jax.Array, rng: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Plays 128 steps in each environment. Returns their last states, and the transitions with GAE's advantages."""

    def act(states: jax.Array, rng: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        action_rng, reset_rng = jax.random.split(rng)
        logits = mlp(params["actor"], states)
        actions = jax.random.categorical(action_rng, logits)
        next_states, has_ended = jax.vmap(cart_pole)(states, actions)
        transition = {
            "state": states,
            "action": actions,
            "log_prob": -optax.softmax_cross_entropy_with_integer_labels(logits, actions),
            "value": mlp(params["critic"], states)[:, 0],
            "next_value": mlp(params["critic"], next_states)[:, 0],
            "discount": 0.99 * ~has_ended,
        }
        first_states = jax.random.uniform(reset_rng, states.shape, minval=-0.05, maxval=0.05)
        return jnp.where(has_ended[:, None], first_states, next_states), transition

    def look_back(advantage: jax.Array, transition: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
        td_error = 1 + transition["discount"] * transition["next_value"] - transition["value"]
        advantage = td_error + 0.95 * transition["discount"] * advantage
        return advantage, advantage

    states, rollout = jax.lax.scan(act, states, jax.random.split(rng, 128))
    _, rollout["advantage"] = jax.lax.scan(look_back, jnp.zeros(len(states)), rollout, reverse=True)
    return states, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rollout)


def ppo_loss(variables: Any, batch: dict[str, jax.Array], rng: None) -> jax.Array:
    logits = mlp(variables["params"]["actor"], batch["state"])
    log_probs = -optax.softmax_cross_entropy_with_integer_labels(logits, batch["action"])
    ratio = jnp.exp(log_probs - batch["log_prob"])
    advantages = jax.nn.standardize(batch["advantage"])
    policy_loss = -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    values = mlp(variables["params"]["critic"], batch["state"])[:, 0]
    value_loss = (values - batch["value"] - batch["advantage"]) ** 2
    entropy = optax.softmax_cross_entropy(logits, jax.nn.softmax(logits))
    return jnp.mean(policy_loss + 0.5 * value_loss - 0.01 * entropy)


def ppo(rng: jax.Array, epochs: int, minibatches: int, rate: float, environments: int = 8) -> Metrics:
    """PPO on the cart pole, with the loss of each minibatch. That loss jumps with each new rollout."""
    learner = adam(rate)

    def train_step(carry: Any, batch: dict[str, jax.Array]) -> tuple[Any, Metrics]:
        variables, state = carry
        variables, state, metrics = learner.step(ppo_loss, variables, state, batch)
        return (variables, state), metrics

    def iteration(carry: Any, rng: jax.Array) -> tuple[Any, Metrics]:
        variables, state, env_states = carry
        rollout_rng, order_rng = jax.random.split(rng)
        env_states, rollout = collect_rollout(variables["params"], env_states, rollout_rng)
        rows = jnp.tile(jnp.arange(len(rollout["action"])), (epochs, 1))
        rows = jax.random.permutation(order_rng, rows, axis=1, independent=True).reshape(epochs * minibatches, -1)
        batches = jax.tree.map(lambda x: x[rows], rollout)
        (variables, state), metrics = jax.lax.scan(train_step, (variables, state), batches)
        return (variables, state, env_states), metrics

    actor_rng, critic_rng, rng = jax.random.split(rng, 3)
    variables = {"params": {"actor": init_mlp(actor_rng, 4, 32, 32, 2), "critic": init_mlp(critic_rng, 4, 32, 32, 1)}}
    start = (variables, learner.init(variables), jnp.zeros((environments, 4)))
    return jax.lax.scan(iteration, start, jax.random.split(rng, 60))[1]


def gan(rng: jax.Array, data: str, watched: tuple[str, ...], batch_size: int = 64) -> Metrics:
    """The `gan` recipe. Returns the metrics of the `watched` sides, in the order of their calls."""
    learner = learners.CompositeLearner("gan")
    features = 2 if data == "ring" else 64

    def score_fakes(params: Any, rng: jax.Array) -> jax.Array:
        fakes = mlp(params["generator"], jax.random.normal(rng, (batch_size, 8)))
        return mlp(params["discriminator"], fakes)

    def discriminator_loss(variables: Any, batch: jax.Array, rng: jax.Array) -> jax.Array:
        real_scores = mlp(variables["params"]["discriminator"], batch)
        return jnp.mean(jax.nn.softplus(-real_scores) + jax.nn.softplus(score_fakes(variables["params"], rng)))

    def generator_loss(variables: Any, batch: jax.Array, rng: jax.Array) -> jax.Array:
        return jnp.mean(jax.nn.softplus(-score_fakes(variables["params"], rng)))

    def train_both(carry: Any, rng: jax.Array) -> tuple[Any, Metrics]:
        variables, state = carry
        data_rng, noise_rng = jax.random.split(rng)
        batch = sample_ring(data_rng, batch_size) if data == "ring" else sample_digits(data_rng, batch_size)[0]
        metrics = {}
        for side, loss_fn in (("discriminator", discriminator_loss), ("generator", generator_loss)):
            variables, state, metrics[side] = learner.step(loss_fn, variables, state, batch, key=noise_rng, only=side)
        return (variables, state), jax.tree.map(lambda *x: jnp.stack(x), *(metrics[side] for side in watched))

    generator_rng, discriminator_rng, rng = jax.random.split(rng, 3)
    generator = init_mlp(generator_rng, 8, 64, 64, features)
    discriminator = init_mlp(discriminator_rng, features, 64, 64, 1)
    variables = {"params": {"generator": generator, "discriminator": discriminator}}
    return jax.lax.scan(train_both, (variables, learner.init(variables)), jax.random.split(rng, 2000))[1]


BOTH_SIDES = ("discriminator", "generator")
TUNING = [
    functools.partial(vae, start=0, length=1000),
    functools.partial(vae, start=300, length=100, kl_weight=4, batch_size=256),
    functools.partial(noisy_labels, start=300, length=1000),
    functools.partial(noisy_labels, start=1500, length=200, batch_size=256),
    functools.partial(more_classes, first=4, period=300),
    functools.partial(warm_restarts, peak=0.01, period=400),
    functools.partial(warm_restarts, peak=0.02, period=1000, batch_size=128),
    functools.partial(grpo, kl_weight=0.04),
    functools.partial(grpo, kl_weight=0.04, frozen_steps=150),
    functools.partial(ppo, epochs=4, minibatches=4, rate=1e-3),
    functools.partial(ppo, epochs=4, minibatches=8, rate=3e-3),
    functools.partial(ppo, epochs=10, minibatches=16, rate=3e-4),
    functools.partial(gan, data="ring", watched=BOTH_SIDES),
    functools.partial(gan, data="ring", watched=("discriminator",), batch_size=256),
    functools.partial(gan, data="digits", watched=("generator",)),
    functools.partial(flow_matching, batch_size=64),
    functools.partial(vae, start=0, length=300, kl_weight=2, batch_size=128),
    functools.partial(vae, start=600, length=500),
    functools.partial(noisy_labels, start=600, length=1000, batch_size=128),
    functools.partial(more_classes, first=6, period=500),
    functools.partial(warm_restarts, peak=0.015, period=250),
    functools.partial(warm_restarts, peak=0.005, period=700, batch_size=128),
    functools.partial(grpo, kl_weight=0.1, prompts=64),
    functools.partial(grpo, kl_weight=0.01, frozen_steps=400, prompts=8),
    functools.partial(ppo, epochs=3, minibatches=8, rate=2e-3, environments=16),
    functools.partial(ppo, epochs=8, minibatches=8, rate=5e-4, environments=4),
    functools.partial(gan, data="digits", watched=BOTH_SIDES),
    functools.partial(gan, data="digits", watched=("discriminator",), batch_size=128),
    functools.partial(gan, data="ring", watched=("generator",), batch_size=128),
    functools.partial(flow_matching, batch_size=8),
    functools.partial(flow_matching, batch_size=256),
]
HELD_OUT = [
    functools.partial(vae, start=0, length=600, kl_weight=3, batch_size=32),
    functools.partial(vae, start=400, length=300, kl_weight=2, batch_size=128),
    functools.partial(noisy_labels, start=900, length=1000, batch_size=96),
    functools.partial(noisy_labels, start=500, length=600, batch_size=256),
    functools.partial(more_classes, first=5, period=400),
    functools.partial(warm_restarts, peak=0.012, period=500, batch_size=32),
    functools.partial(warm_restarts, peak=0.008, period=300, batch_size=128),
    functools.partial(grpo, kl_weight=0.02, prompts=32),
    functools.partial(grpo, kl_weight=0.2, frozen_steps=250, prompts=4),
    functools.partial(ppo, epochs=4, minibatches=16, rate=1e-3, environments=16),
    functools.partial(ppo, epochs=5, minibatches=4, rate=2.5e-3, environments=4),
    functools.partial(gan, data="ring", watched=BOTH_SIDES, batch_size=128),
    functools.partial(gan, data="ring", watched=("discriminator",), batch_size=32),
    functools.partial(gan, data="digits", watched=("generator",), batch_size=128),
    functools.partial(flow_matching, batch_size=16),
]
SUITES = {"tuning": (TUNING, range(6)), "held-out": (HELD_OUT, range(400, 412))}


def describe(run: functools.partial) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in run.keywords.items())
    return f"{run.func.__name__}({settings})"


def record(run: Run, seeds: range) -> Iterator[list[dict[str, float]]]:
    """Trains from each seed, and yields the metrics of its steps as a watchdog reads them."""
    compiled = jax.jit(run)
    for seed in seeds:
        metrics = compiled(jax.random.key(seed))
        losses = np.ravel(metrics["loss"]).tolist()
        skips = np.ravel(metrics["consecutive_skips"]).tolist()
        yield [{"loss": loss, "consecutive_skips": count} for loss, count in zip(losses, skips, strict=True)]


def judge(history: list[dict[str, float]]) -> tuple[int | None, int]:
    """Returns the step of the alarm, if there is one, and the most steps by which `sound_step` has lagged."""
    watchdog = learners.Watchdog()
    longest_lag = 0
    for step, metrics in enumerate(history, 1):
        if watchdog.has_diverged(step, metrics):
            return step, longest_lag
        longest_lag = max(longest_lag, step - watchdog.sound_step)
    return None, longest_lag


def main(runs: list[functools.partial], seeds: range) -> None:
    total = 0
    for run in runs:
        verdicts = [judge(history) for history in record(run, seeds)]
        alarms = [step for step, _ in verdicts if step is not None]
        longest_lag = max(lag for _, lag in verdicts)
        total += len(alarms)
        print(f"{describe(run)}: alarms at steps {alarms}, longest lag {longest_lag}", flush=True)
    print(f"Alarms in {total} of {len(runs) * len(seeds)} runs.")


if __name__ == "__main__":
    suite = "".join(sys.argv[1:])
    if suite not in SUITES:
        sys.exit(__doc__)
    main(*SUITES[suite])
