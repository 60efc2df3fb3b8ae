"""A config-driven optimizer layer for JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from learners.checkpoint.checkpointer import Checkpointer as Checkpointer
    from learners.checkpoint.checkpointer import Restored as Restored
    from learners.checkpoint.migration.matching import MigrationReport as MigrationReport
    from learners.config.load import load_config as load_config
    from learners.config.registry import register as register
    from learners.config.schema import Config as Config
    from learners.core.gradients.loss import Loss as Loss
    from learners.core.parts.averages import delayed_update as delayed_update
    from learners.core.parts.averages import periodic_incremental_update as periodic_incremental_update
    from learners.core.state import SkipReason as SkipReason
    from learners.errors import CheckpointError as CheckpointError
    from learners.errors import ConfigError as ConfigError
    from learners.errors import DivergenceError as DivergenceError
    from learners.flax.batch_stats import reestimate_batch_stats as reestimate_batch_stats
    from learners.flax.nnx_optimizer import Optimizer as Optimizer
    from learners.flax.train_state import TrainState as TrainState
    from learners.jobs.job import Task as Task
    from learners.learner import CompositeLearner as CompositeLearner
    from learners.optax_compat import metrics_of as metrics_of
    from learners.reports.explain import Explanation as Explanation
    from learners.sizing.fit import FitReport as FitReport
    from learners.sizing.fit import fit as fit
    from learners.training.api import train as train
    from learners.training.result import TrainResult as TrainResult
    from learners.training.watchdog import Watchdog as Watchdog
    from learners.variables.learner_state import LearnerState as LearnerState
    from learners.weights.exporting import export_variables as export_variables
    from learners.weights.loading import load_variables as load_variables

__version__ = "0.2.0"

# Imported on first use: JAX and Orbax take seconds to load, which `learners --help` should not wait for.
_MODULES = {
    "CheckpointError": "errors",
    "Checkpointer": "checkpoint.checkpointer",
    "CompositeLearner": "learner",
    "Config": "config.schema",
    "ConfigError": "errors",
    "DivergenceError": "errors",
    "Explanation": "reports.explain",
    "FitReport": "sizing.fit",
    "LearnerState": "variables.learner_state",
    "Loss": "core.gradients.loss",
    "MigrationReport": "checkpoint.migration.matching",
    "Optimizer": "flax.nnx_optimizer",
    "Restored": "checkpoint.checkpointer",
    "SkipReason": "core.state",
    "Task": "jobs.job",
    "TrainResult": "training.result",
    "TrainState": "flax.train_state",
    "Watchdog": "training.watchdog",
    "delayed_update": "core.parts.averages",
    "export_variables": "weights.exporting",
    "fit": "sizing.fit",
    "load_config": "config.load",
    "load_variables": "weights.loading",
    "metrics_of": "optax_compat",
    "periodic_incremental_update": "core.parts.averages",
    "reestimate_batch_stats": "flax.batch_stats",
    "register": "config.registry",
    "train": "training.api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'learners' has no attribute '{name}'")
    try:
        module = importlib.import_module(f"learners.{_MODULES[name]}")
    except AttributeError as error:  # Python would take it to mean that we lack the name, and drop it
        raise ImportError(f"learners.{name} cannot be imported: {error}. Do flax and jax fit together?") from error
    value = globals()[name] = getattr(module, name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
