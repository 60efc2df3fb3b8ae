"""The benchmark's row that trains the `text` task on 4 simulated workers, by DiLoCo and by data parallelism."""

import jax
import numpy as np
from flax import jax_utils

import learners
from learners.jobs.job import Job
from learners.tasks import text

WORKERS, ROWS, STEPS = 4, 8, 400
OUTER = {"step_size": 0.7, "axis_name": "workers"}
SIDES = {
    "data parallelism": (None, "workers"),
    "DiLoCo, period 10": (OUTER | {"period": 10, "momentum": 0.5}, ()),
    "DiLoCo, period 50": (OUTER | {"period": 50, "momentum": 0.5}, ()),
    "the same, momentum 0.9": (OUTER | {"period": 50, "momentum": 0.9}, ()),
    "one worker alone": (None, ()),
}


def diloco():
    print(f"\nThe text task on {WORKERS} workers with {ROWS} rows each, {STEPS} steps: held-out loss for 3 seeds")
    task, devices = text.task(batch_size=WORKERS * ROWS), jax.devices("cpu")[:WORKERS]
    rate = {"name": "wsd", "peak_value": 4e-3, "warmup_steps": "5%", "stable_steps": "45%", "decay_steps": "50%"}
    for name, (lookahead, axis_name) in SIDES.items():
        own = {"optimizer": {"name": "adamw", "learning_rate": rate, "b1": 0.8, "b2": 0.95}, "lookahead": lookahead}
        config = {"total_steps": STEPS, "rules": [{"learner": "all"}], "learners": {"all": own}, "clip_global_norm": 1}
        job, losses = Job(task, learners.CompositeLearner(config), None), []

        def step(carry, rows, job=job, axis_name=axis_name):
            return job.learner.step(job.loss, *carry, rows, axis_name=axis_name)[:2]

        on_workers = jax.pmap(step, "workers", devices=devices)
        for seed in range(3):
            variables = job.create(seed)
            carry = jax_utils.replicate((variables, job.learner.init(variables)), devices)
            for index in range(STEPS):
                rows = task.batch(seed * STEPS + index, slice(None)).reshape(WORKERS, ROWS, -1)
                carry = jax.block_until_ready(on_workers(carry, rows))
            losses.append(job.evaluate(jax.tree.map(lambda x: np.asarray(x)[0], carry[0]))["loss"])
        print(f"  {name:<24}{np.mean(losses):.3f}: {', '.join(f'{x:.3f}' for x in losses)}", flush=True)
