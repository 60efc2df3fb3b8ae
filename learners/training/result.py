"""The result of `learners.train`."""

import dataclasses

from learners.core.plan import PyTree
from learners.variables.learner_state import LearnerState


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """The weights, the state and the metrics at the end of a run, as `train` returns them.

    Args:
        variables: the live weights, which are Linen's variables or the `nnx.State` of the model.
        state: the learner's state. `learner.eval_variables(variables, state)` gives the weights to evaluate.
        metrics: the last line of `metrics.jsonl`. The metrics of speed are missing if the run had already ended
            before this call to `train`.

    Example:
        >>> import jax.numpy as jnp, learners, numpy as np
        >>> from flax import nnx
        >>> task = learners.Task(
        ...     init=lambda rng: nnx.Linear(4, 4, rngs=nnx.Rngs(rng)),
        ...     loss=lambda model, x: jnp.mean((model(x) - x) ** 2),
        ...     batch_size=4,
        ...     batch=lambda step, rows: np.eye(4, dtype=np.float32)[rows],
        ... )
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 2.0}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> result = learners.train(task, learner, "linear", steps=50)
        config: ...
        >>> model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        >>> nnx.update(model, result.variables)
        >>> bool(jnp.allclose(model(jnp.eye(4)), jnp.eye(4), atol=0.01))
        True
    """

    variables: PyTree
    state: LearnerState
    metrics: dict[str, float]
