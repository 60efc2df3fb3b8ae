"""Why a step was skipped."""

import enum


class SkipReason(enum.IntEnum):
    """Why a step was skipped: the values of the metric `skip_reason`.

    Example:
        >>> import learners
        >>> learners.SkipReason(3).name
        'RESULT'
    """

    NONE = 0
    """The step was accepted."""
    GRADIENT = 1
    """A gradient is not finite, or their norm overflows."""
    STATE_UPDATE = 2
    """A state update is not finite in the type that it would be stored in."""
    RESULT = 3
    """All inputs are finite, but the new weights or the new state would not be."""
    NORM = 4
    """The gradient norm is above `skip.max_norm`."""
    SPIKE = 5
    """A learner's gradient norm leaps above those before it."""
    EMPTY_BATCH = 6
    """The whole batch has a `Loss.weight` of 0."""
    HYPERPARAMETER = 7
    """A schedule or an input has a value that is not finite, or that the config would refuse."""
    LOSS = 8
    """The loss is not finite, and an optimizer needs it."""
