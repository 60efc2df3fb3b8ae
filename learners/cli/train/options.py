"""What `learners train` was asked to do, and how it answers."""

import dataclasses
from typing import Literal

import jax

from learners.weights.loading import Conversion


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of these names. `learners train --help` explains them."""

    workdir: str
    steps: int
    seed: int
    task: str
    data: str | None
    log_every: int
    eval_every: int | None
    save_every: int
    keep: int | None
    keep_every: int | None
    keep_best: str | None
    frozen: Literal["each_step", "once"]
    save_timeout: int
    from_step: int | None
    max_skips: int
    migrate: bool
    rename: dict[str, str | None]
    tensorboard: bool
    inputs: dict[str, float]
    init_from: str | None
    conversion: Conversion
    """Of the weights in `init_from`."""
    skip_batches: int
    restart_stream: bool


def say(*lines: object) -> None:
    if jax.process_index() == 0:
        print(*lines, sep="\n", flush=True)
