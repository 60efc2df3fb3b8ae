"""A config-driven optimizer layer for JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from learners.adapters.linen import TrainState as TrainState
    from learners.adapters.nnx import Optimizer as Optimizer
    from learners.adapters.statistics import reestimate_batch_stats as reestimate_batch_stats
    from learners.adapters.task import Task as Task
    from learners.checkpoint.checkpointer import Checkpointer as Checkpointer
    from learners.checkpoint.weights import load_variables as load_variables
    from learners.config.load import load_config as load_config
    from learners.config.registry import register as register
    from learners.config.schema import Config as Config
    from learners.core.averages import delayed_update as delayed_update
    from learners.core.averages import periodic_incremental_update as periodic_incremental_update
    from learners.core.gradients import Loss as Loss
    from learners.core.state import LearnerState as LearnerState
    from learners.errors import CheckpointError as CheckpointError
    from learners.errors import ConfigError as ConfigError
    from learners.learner import CompositeLearner as CompositeLearner
    from learners.tpu.fit import fit as fit

# Imported on first use: JAX and Orbax take seconds to load, which `learners --help` should not wait for.
_HOMES = {
    "CheckpointError": "errors",
    "Checkpointer": "checkpoint.checkpointer",
    "CompositeLearner": "learner",
    "Config": "config.schema",
    "ConfigError": "errors",
    "LearnerState": "core.state",
    "Loss": "core.gradients",
    "Optimizer": "adapters.nnx",
    "Task": "adapters.task",
    "TrainState": "adapters.linen",
    "delayed_update": "core.averages",
    "fit": "tpu.fit",
    "load_config": "config.load",
    "load_variables": "checkpoint.weights",
    "periodic_incremental_update": "core.averages",
    "reestimate_batch_stats": "adapters.statistics",
    "register": "config.registry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'learners' has no attribute '{name}'")
    value = globals()[name] = getattr(importlib.import_module(f"learners.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
