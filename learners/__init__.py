"""A config-driven optimizer layer for JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from learners.adapters.linen import TrainState as TrainState
    from learners.adapters.nnx import Optimizer as Optimizer
    from learners.adapters.optax import metrics_of as metrics_of
    from learners.adapters.statistics import reestimate_batch_stats as reestimate_batch_stats
    from learners.checkpoint.checkpointer import Checkpointer as Checkpointer
    from learners.checkpoint.checkpointer import Restored as Restored
    from learners.checkpoint.matching import MigrationReport as MigrationReport
    from learners.config.load import load_config as load_config
    from learners.config.registry import register as register
    from learners.config.schema import Config as Config
    from learners.divergence import Watchdog as Watchdog
    from learners.errors import CheckpointError as CheckpointError
    from learners.errors import ConfigError as ConfigError
    from learners.errors import DivergenceError as DivergenceError
    from learners.gradients.loss import Loss as Loss
    from learners.jobs.fit import FitReport as FitReport
    from learners.jobs.fit import fit as fit
    from learners.jobs.job import Task as Task
    from learners.learner import CompositeLearner as CompositeLearner
    from learners.parts.averages import delayed_update as delayed_update
    from learners.parts.averages import periodic_incremental_update as periodic_incremental_update
    from learners.reports.explain import Explanation as Explanation
    from learners.state import SkipReason as SkipReason
    from learners.training.api import train as train
    from learners.training.result import TrainResult as TrainResult
    from learners.variables.state import LearnerState as LearnerState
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
    "FitReport": "jobs.fit",
    "LearnerState": "variables.state",
    "Loss": "gradients.loss",
    "MigrationReport": "checkpoint.matching",
    "Optimizer": "adapters.nnx",
    "Restored": "checkpoint.checkpointer",
    "SkipReason": "state",
    "Task": "jobs.job",
    "TrainResult": "training.result",
    "TrainState": "adapters.linen",
    "Watchdog": "divergence",
    "delayed_update": "parts.averages",
    "export_variables": "weights.exporting",
    "fit": "jobs.fit",
    "load_config": "config.load",
    "load_variables": "weights.loading",
    "metrics_of": "adapters.optax",
    "periodic_incremental_update": "parts.averages",
    "reestimate_batch_stats": "adapters.statistics",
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
