"""Every key of a config. The docstrings of the classes and their fields become the JSON Schema's descriptions."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from omegaconf import OmegaConf

from learners.config import values
from learners.config.arguments import read_chain, read_constraint, read_scalar
from learners.config.calls import Chain, Constraint, Scalar, counts_snapshots, schedule_in, to_plain
from learners.config.conflicts import config_conflicts, learner_conflicts
from learners.config.references import escape_references
from learners.config.section import Boolean, FrozenDict, Section, freeze, reader
from learners.config.selector import Regex, Selector
from learners.config.values import Bounds, Scope
from learners.errors import suggest


# The next three classes only describe mappings for the JSON Schema. `arguments.py` reads those mappings.
class Named(pydantic.BaseModel, extra="allow"):
    """An optimizer or a schedule from the registry, with its arguments."""

    name: str
    """The name of a built-in or registered optimizer or schedule. The other keys are its arguments."""


class InputReference(pydantic.BaseModel, extra="forbid"):
    """One of `inputs`, times a number or a schedule."""

    input: str
    """The name under which the input is declared in `inputs`."""
    times: float | str | Named = 1
    """The number or schedule that the input is multiplied by."""


class NamedConstraint(Selector, extra="allow"):
    """A selector, with a constraint from the registry and its arguments."""

    name: str
    """The name of the constraint: `clip`, `max_norm`, `unit_norm`, or a registered one."""


def _scoped(read: Callable[[Any, Scope], Any], json_type: Any) -> pydantic.PlainValidator:
    """Returns a validator for a field that may hold a duration or an input, and so is read with the config's scope."""

    def validate(raw: Any, info: pydantic.ValidationInfo) -> Any:
        return read(raw, _context(info)["scope"])

    return reader(validate, json_type)


def _context(info: pydantic.ValidationInfo) -> Any:
    """Returns what `load_config` tells the validators about the rest of the config."""
    return info.context or {}


def _number(bounds: Bounds) -> pydantic.PlainValidator:
    """Returns a validator for a fixed number."""
    return reader(lambda raw: bounds.check(values.number(raw)), float | str)


def _scalar(bounds: Bounds) -> pydantic.PlainValidator:
    """Returns a validator for a number, a schedule or an input."""
    return _scoped(lambda raw, scope: read_scalar(raw, scope, bounds), float | str | Named | InputReference)


def _read_limit(raw: Any, scope: Scope) -> Scalar | None:
    """Reads a positive limit. Both null and infinity mean that there is none."""
    if values.is_none(raw):
        return None
    limit = read_scalar(raw, scope, Bounds(0, open_low=True))
    return None if limit == math.inf else limit


def _read_total_steps(raw: object, scope: Scope) -> int:
    if isinstance(raw, str) and "%" in raw:
        raise ValueError("it is what `%` refers to. Give it in steps or in epochs.")
    return scope.steps(raw, least=1)


def _read_scheduled_period(raw: Any, scope: Scope) -> Scalar:
    if isinstance(raw, Mapping):
        return read_scalar(raw, scope, values.NON_NEGATIVE)
    return scope.steps(raw, least=1)


def _read_average_decay(raw: Any, info: pydantic.ValidationInfo) -> Scalar:
    """Reads an average's decay. A schedule that counts snapshots is told when the average takes them."""
    # `info.data` holds the valid fields that are declared before this one.
    timing = {key: info.data[key] for key in ("start_step", "period") if key in info.data}
    return read_scalar(raw, _context(info)["scope"], values.UNIT, **timing)


def _read_mesh_axes(raw: Any) -> tuple[str, ...]:
    if values.is_none(raw):
        return ()
    axes = tuple(raw) if isinstance(raw, list) else (raw,)
    if not all(isinstance(axis, str) for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(f"expected the name of a mesh axis, or a list of different ones; got {raw!r}.")
    return axes


def _read_offload(raw: Any) -> bool:
    if raw == "pinned_host":
        return True
    if values.is_none(raw):
        return False
    return values.boolean(raw)


def _check_learner_name(name: str, info: pydantic.ValidationInfo) -> str:
    learner_names = _context(info)["learners"]
    if name not in learner_names:
        raise ValueError(f"there is no learner '{name}'. {suggest(name, learner_names)}")
    return name


def _switch(raw: Any) -> Any:
    """Lets `true` stand for a section with its defaults, and `false` for no section."""
    if isinstance(raw, bool):
        return {} if raw else None
    return raw


def _null_as_text(raw: Any) -> Any:
    """Lets null stand for the choice `none`."""
    return "none" if values.is_none(raw) else raw


_FROZEN = pydantic.AfterValidator(freeze)
Count = Annotated[int, reader(lambda raw: values.integer(raw, least=1), int | str)]
Axis = Annotated[int, reader(lambda raw: values.integer(raw), int | str)]
StepNumber = Annotated[int, _scoped(lambda raw, scope: scope.steps(raw), int | str)]
Period = Annotated[int, _scoped(lambda raw, scope: scope.steps(raw, least=1), int | str)]
ScheduledPeriod = Annotated[Scalar, _scoped(_read_scheduled_period, int | str | Named | InputReference)]
FiniteNumber = Annotated[float, _number(values.FINITE)]
Fraction = Annotated[Scalar, _scalar(values.UNIT)]
Positive = Annotated[Scalar, _scalar(values.POSITIVE)]
NonNegative = Annotated[Scalar, _scalar(values.NON_NEGATIVE)]
Limit = Annotated[Scalar | None, _scoped(_read_limit, float | str | Named | InputReference | None)]
FloatType = Annotated[str, reader(values.float_type, str)]
StateType = Annotated[str, reader(values.state_type, str)]
Rounding = Literal["nearest", "stochastic"]
MeshAxes = Annotated[tuple[str, ...], reader(_read_mesh_axes, str | list[str] | None)]
Offload = Annotated[bool, reader(_read_offload, bool | str)]
LearnerName = Annotated[str, pydantic.AfterValidator(_check_learner_name)]
UpdateType = Literal["all", "optimizer", "state", "none"]


class Stack(Section):
    """Scanned layers, whose arrays each hold the same leaf of every layer."""

    match: Regex
    """A regex for the whole prefix that the stacked paths share. Each layer's number is inserted after the prefix."""
    axis: Axis = 0
    """The axis along which the layers lie."""
    exclude: Regex | None = None
    """A regex for the whole paths of the leaves that the layers share, which are not stacked."""
    collection: str | None = None
    """The only collection that this entry applies to, for a model whose collections are stacked on different axes."""
    optional: Boolean = False
    """If true, it is no error that the model has no such stack."""


class Rule(Selector):
    """A selector that says which learner owns its leaves, and what may change them."""

    learner: LearnerName | None = None
    """The name of the learner that optimizes the selected leaves."""
    update: Annotated[UpdateType, pydantic.BeforeValidator(_null_as_text)] = "all"
    """What may change the leaves: the `optimizer`, `state` updates from the model, both (`all`) or neither (`none`)."""

    def conflicts(self) -> list[tuple[str, str]]:
        if self.learner is not None and self.update in ("state", "none"):
            return [("learner", f"no optimizer runs under `update: {self.update}`. Remove one of the two.")]
        return []


class Lookahead(Section):
    """Slow weights that step towards the fast, live weights at intervals."""

    period: Period = 5
    """The number of the learner's updates from one slow step to the next."""
    step_size: Fraction = 0.5
    """The share of the distance to the fast weights that the slow weights move in a slow step."""
    sync: Boolean = True
    """If true, the fast weights restart from the slow weights after each slow step."""
    momentum: Annotated[Scalar, _scalar(values.BELOW_ONE)] = 0
    """The Nesterov momentum of the slow step."""
    axis_name: MeshAxes = pydantic.Field(default_factory=tuple)
    """The axis of independent workers, whose slow weights move towards the mean of their fast weights (DiLoCo)."""


class Kfac(Section):
    """K-FAC, which preconditions each layer's gradient with two Kronecker factors of the curvature."""

    damping: Positive = 0.03
    """The number that is added to every eigenvalue of the curvature."""
    factor_decay: Fraction = 0.95
    """The decay of the factors' running averages."""
    factor_period: ScheduledPeriod = 1
    """The number of updates from one estimate of the factors to the next."""
    inverse_period: ScheduledPeriod = 10
    """The number of updates from one eigendecomposition of the factors to the next."""
    kl_clip: Limit = 0.001
    """The limit on a step's size, as the curvature measures it. With null there is no limit."""
    max_factor_size: Count = 4096
    """The largest number of rows that a factor may have."""


class IndependentDecay(Selector):
    """A weight decay on the selected leaves that follows the learning rate's schedule, but not its size."""

    rate: Fraction
    """The share of each weight that an update takes away while the learning rate is at its peak."""
    cautious: Boolean = False
    """If true, only the elements whose update points towards 0 are decayed."""


def _expand_bare_rate(raw: Any) -> Any:
    """Lets a number, a schedule or an input stand for `{rate: ...}`."""
    if raw is None:
        return None
    is_section = isinstance(raw, Mapping) and "name" not in raw and "input" not in raw
    return raw if is_section else {"rate": raw}


class Learner(Section):
    """One optimizer with its settings."""

    optimizer: Annotated[Chain, _scoped(read_chain, Named | list[Named])]
    """An optimizer's name with its arguments, or a list of such mappings, which are chained in order."""
    clip_global_norm: Limit = None
    """The norm to which this learner's gradients are clipped, after the top-level clip."""
    lookahead: Annotated[Lookahead | None, pydantic.BeforeValidator(_switch)] = None
    """The settings of Lookahead's slow weights, or `true` for the defaults."""
    kfac: Annotated[Kfac | None, pydantic.BeforeValidator(_switch)] = None
    """The settings of K-FAC preconditioning, or `true` for the defaults."""
    independent_decay: Annotated[IndependentDecay | None, pydantic.BeforeValidator(_expand_bare_rate)] = None
    """A weight decay that follows the learning rate's schedule, but not its size. Give a rate, or a mapping."""
    reuse_gradient: Boolean = False
    """If true, a step reuses the last line search's gradient. The loss and the batch must then never change."""
    start_step: StepNumber = 0
    """The first step on which the learner runs."""
    stop_step: Period | None = None
    """The first step on which the learner no longer runs."""
    period: Period = 1
    """The learner runs on every `period`-th step."""
    state_dtype: StateType | None = None
    """The type in which moments are stored: float32 by default, a narrower floating-point type, or int8."""
    rounding: Rounding = "stochastic"
    """How results are rounded when they are stored in half-precision weights or in narrow moments."""
    master_weights: Boolean = False
    """If true, the learner keeps a float32 copy of its half-precision leaves, and updates that copy."""
    offload: Offload = False
    """If true, the learner's state is kept in pinned host memory."""
    optional: Boolean = False
    """If true, it is no error that the learner owns no leaf."""

    @property
    def rounds_weights_stochastically(self) -> bool:
        """Whether the weights are rounded at random. Master weights keep what rounding loses, so they need none."""
        return self.rounding == "stochastic" and not self.master_weights

    @property
    def workers(self) -> tuple[str, ...]:
        """The axes along which independent workers share their slow steps."""
        return self.lookahead.axis_name if self.lookahead else ()

    @property
    def narrows_state(self) -> bool:
        """Whether `state_dtype` is set, or an argument such as `mu_dtype` asks for half precision."""
        if self.state_dtype is not None:
            return True
        return any(transform.narrowing_arguments() for transform in self.optimizer.walk())

    def conflicts(self) -> list[tuple[str, str]]:
        return list(learner_conflicts(self))


class LrScale(Selector):
    """A factor on the whole update of the selected leaves."""

    scale: NonNegative | None = None
    """The update is multiplied by this factor."""
    layer_decay: Positive | None = None
    """The update is multiplied by this factor once for each layer that comes after the leaf's own."""
    stack_axis: Axis | None = None
    """The axis along which one array stacks the layers. Without it, `layer_decay` needs a group `layer` in `match`."""

    def conflicts(self) -> list[tuple[str, str]]:
        has_stack_axis = self.stack_axis is not None
        if self.layer_decay is None:
            if has_stack_axis:
                return [("stack_axis", "has no effect without `layer_decay`.")]
            if self.scale is None:
                return [("scale", "give `scale`, `layer_decay` or both.")]
            return []
        has_layer_group = "layer" in re.compile(self.match).groupindex
        if has_layer_group == has_stack_axis:  # both, or neither
            return [("layer_decay", r"needs either a group (?P<layer>\d+) in `match`, or `stack_axis`.")]
        return []


class Spike(Section):
    """The detection of steps whose gradient norm or loss leaps above its running mean."""

    watch: tuple[Literal["grad_norm", "loss"], ...] = ("grad_norm",)
    """The values to watch for spikes: each learner's gradient norm, the loss, or both."""
    deviations: Positive = 6.0
    """A value is a spike if it lies more than this many standard deviations above its running mean."""
    decay: Fraction = 0.99
    """The decay of the running mean and variance."""
    warmup_steps: StepNumber = 20
    """The number of updates at the start during which no spike is skipped."""
    patience: Period = 10
    """After this many spikes in a row, the higher value counts as normal."""

    def conflicts(self) -> list[tuple[str, str]]:
        if not self.watch:
            return [("watch", "names nothing. Write [grad_norm], [loss] or both, or `spike: false`.")]
        return []


class Skip(Section):
    """The conditions under which a whole step is left out."""

    nonfinite: Boolean = True
    """If true, a step that would store a NaN or an infinity is skipped."""
    max_norm: Limit = None
    """A step whose gradient norm is above this limit is skipped."""
    spike: Annotated[Spike | None, pydantic.BeforeValidator(_switch)] = None
    """The settings for skipping spikes in the gradient norm or the loss, or `true` for the defaults."""


_LOSS_SCALE_BOUNDS = Bounds(0, 1e38, open_low=True)


class LossScale(Section):
    """A dynamic loss scale, which grows while the gradients stay finite and shrinks when they overflow."""

    init: Annotated[float, _number(_LOSS_SCALE_BOUNDS)] = 65536
    """The scale on the first step."""
    growth_period: Period = 2000
    """After this many good steps in a row, the scale is multiplied by `factor`."""
    factor: Annotated[float, _number(Bounds(1, 1e38, open_low=True))] = 2
    """The scale is multiplied by this factor when it grows, and divided by it after an overflow."""


def _read_loss_scale(raw: Any, info: pydantic.ValidationInfo) -> LossScale | float | None:
    if raw is None:
        return None
    if raw == "dynamic":
        raw = {}
    if isinstance(raw, Mapping):
        return LossScale.model_validate(raw, context=info.context)
    try:
        return _LOSS_SCALE_BOUNDS.check(values.number(raw))
    except ValueError:
        raise ValueError(f"expected `dynamic`, a positive number or a mapping; got {raw!r}.") from None


class Microbatches(Section):
    """How `step` splits its batch."""

    count: Count
    """The number of microbatches that the batch is split into."""
    group_size: Count = 1
    """The number of consecutive rows that must stay in the same microbatch."""


def _read_microbatches(raw: Any, info: pydantic.ValidationInfo) -> Microbatches | int:
    if isinstance(raw, Mapping):
        return Microbatches.model_validate(raw, context=info.context)
    return values.integer(raw, least=1)


def _read_accumulate(raw: Any, scope: Scope) -> Scalar:
    if isinstance(raw, Mapping):
        return read_scalar(raw, scope, values.NON_NEGATIVE)
    return values.integer(raw, least=1)


class Sam(Section):
    """Sharpness-aware minimization, which updates with a second gradient that is taken a little way uphill."""

    rho: NonNegative = 0.05
    """The distance that the weights are moved uphill for the second gradient."""
    adaptive: Boolean = False
    """If true, `rho` is measured relative to each weight's size."""


class Average(Selector):
    """A slow copy of the selected leaves, such as an EMA, a target network or SWA."""

    period: Period = 1
    """The copy moves on every `period`-th step."""
    start_step: StepNumber = 0
    """The first step on which the copy moves."""
    decay: Annotated[Scalar, reader(_read_average_decay, float | str | Named | InputReference)]
    """When the copy moves, it becomes `decay * copy + (1 - decay) * live`. A decay of 0 makes a hard copy."""
    before_start: Literal["hold", "copy"] | None = None
    """Until `start_step`, `hold` keeps the copy's first value, and `copy` takes the live leaves on every step.

    The default is `copy`, unless `decay` is 0.
    """
    follows: LearnerName | None = None
    """The name of a learner. If it is given, only that learner's updates count as the average's steps."""
    init: Literal["copy", "zeros"] = "copy"
    """The copy starts as a `copy` of the live leaves, or as `zeros`."""
    debias: Boolean = False
    """If true, the average is corrected so that the value it started from has no share in it."""
    collections: Literal["average", "copy", "live"] = "average"
    """Leaves outside `params` are averaged (`average`), copied on each move (`copy`), or not kept at all (`live`)."""
    dtype: FloatType | None = None
    """The type in which the copy is stored, which is float32 by default."""
    rounding: Rounding = "stochastic"
    """How the copy is rounded when it is stored in a half-precision `dtype`."""
    offload: Offload = False
    """If true, the copy is kept in pinned host memory."""

    @property
    def tracks_until_start(self) -> bool:
        """Whether the copy takes the live leaves on every step before `start_step`."""
        # With a decay of 0, a copy that tracked would just be the live weights, before `start_step` and after.
        default = "hold" if self.decay == 0 else "copy"
        before_start = self.before_start or default
        return self.start_step > 1 and before_start == "copy"

    def conflicts(self) -> list[tuple[str, str]]:
        if self.before_start == "copy" and self.start_step == 0:
            return [("before_start", "has no effect without `start_step`.")]
        schedule = schedule_in(self.decay)
        if schedule is None or not counts_snapshots(schedule):
            return []
        decay_arguments = dict(schedule.arguments)
        for key in ("start_step", "period"):
            if key in decay_arguments and decay_arguments[key] != getattr(self, key):
                return [("decay", f"it counts the average's own snapshots. Give `{key}` to the average alone.")]
        return []


class ShardingRule(Selector):
    """A selector that says how its leaves are split over the mesh."""

    spec: tuple[MeshAxes, ...]
    """Each axis of the leaf has one entry here: the mesh axis that splits it, a list of mesh axes, or null."""


class Sharding(Section):
    """How the leaves and the optimizer state are split over the mesh."""

    rules: tuple[ShardingRule, ...] = ()
    """A leaf that brings no sharding of its own gets that of the first rule that fits it."""
    state_axes: MeshAxes = pydantic.Field(default_factory=tuple)
    """The mesh axes over which optimizer state and averages are split, beyond their leaves' sharding (ZeRO-1)."""


class Metrics(Section):
    """The optional metrics, which cost time."""

    update_norm: Boolean = False
    """If true, the norm of each learner's update is reported."""
    param_norm: Boolean = False
    """If true, the norm of each learner's parameters is reported."""
    per_leaf: Boolean = False
    """If true, each leaf's gradient norm is reported too, as are its update and parameter norms if those are on."""


class Config(Section):
    """A validated config. Get one from `load_config`, and do not construct it directly.

    Its keys are attributes. It is immutable, and equal to any other config that means the same.

    Example:
        >>> import learners
        >>> config = learners.load_config({"total_steps": 200, "rules": [{"update": "none"}]})
        >>> config.total_steps, config.rules[0].update
        (200, 'none')
        >>> config == learners.load_config({"total_steps": "2 * 100", "rules": [{"match": ".*", "update": "none"}]})
        True
    """

    vars: Annotated[dict[str, Any], _FROZEN] = pydantic.Field(default_factory=FrozenDict)
    """Values of your own, which the rest of the config can refer to as ${vars.name}."""
    total_steps: Annotated[int, _scoped(_read_total_steps, int | str)] | None = None
    """The length of the run, which lets a duration be written as `5%`. It may itself be written as `90 epochs`."""
    steps_per_epoch: Count | None = None
    """The length of an epoch, which lets a duration be written as `2 epochs`."""
    updates_per_epoch: Count | None = None
    """The updates in an epoch. Use it instead of `steps_per_epoch` if `accumulate` makes an update of many batches."""
    inputs: Annotated[dict[str, FiniteNumber], _FROZEN] = pydantic.Field(default_factory=FrozenDict)
    """The hyperparameters that are given at run time, with their defaults. Write {input: NAME} to read one."""
    stacks: tuple[Stack, ...] | None = None
    """The scanned layers, which selectors then see one by one, as in the unrolled model. [] says there are none."""
    rules: tuple[Rule, ...]
    """The rules that assign leaves to learners, or freeze them. The first rule that fits a leaf owns it."""
    learners: Annotated[dict[str, Learner], _FROZEN] = pydantic.Field(default_factory=FrozenDict)
    """The optimizers with their settings, under the names that the rules use."""
    lr_scales: tuple[LrScale, ...] = ()
    """Factors on the updates of selected leaves. All entries that fit a leaf apply."""
    constraints: tuple[Annotated[Constraint, _scoped(read_constraint, NamedConstraint)], ...] = ()
    """Projections that act on a trained leaf after each update. All entries that fit a leaf apply, in order."""
    loss_scale: Annotated[LossScale | float | None, reader(_read_loss_scale, LossScale | float | str | None)] = None
    """The factor on the loss of a float16 model: `dynamic`, a fixed number, or the settings of a dynamic scale."""
    clip_global_norm: Limit = None
    """The norm to which the gradients of all trainable leaves together are clipped."""
    skip: Skip = pydantic.Field(default_factory=Skip.model_construct)
    """The conditions under which a whole step is left out."""
    microbatches: Annotated[Microbatches | int, reader(_read_microbatches, Microbatches | int | str)] = 1
    """`step` splits its batch into this many parts, and makes one update from them."""
    accumulate: Annotated[Scalar, _scoped(_read_accumulate, int | str | Named | InputReference)] = 1
    """The gradients of this many calls are accumulated into one update."""
    sam: Annotated[Sam | None, pydantic.BeforeValidator(_switch)] = None
    """The settings of sharpness-aware minimization, or `true` for the defaults."""
    averages: Annotated[dict[str, Average], _FROZEN] = pydantic.Field(default_factory=FrozenDict)
    """Slow copies of the weights by name, such as EMAs, target networks and SWA."""
    sharding: Sharding = pydantic.Field(default_factory=Sharding.model_construct)
    """How the leaves and the optimizer state are split over the mesh."""
    metrics: Metrics = pydantic.Field(default_factory=Metrics.model_construct)
    """The optional metrics that each call reports."""

    _source: str = "config"

    def conflicts(self) -> list[tuple[str, str]]:
        """Returns the top-level keys that are valid alone but not beside the others, each with the reason.

        `load_config` refuses a config with any such key, so a loaded config has none.

        Example:
            >>> import learners
            >>> learners.load_config("default").conflicts()
            []
        """
        return list(config_conflicts(self))

    @property
    def parts_of_a_batch(self) -> tuple[int, int]:
        """The number of microbatches, and the number of consecutive rows that stay together."""
        if isinstance(self.microbatches, int):
            return self.microbatches, 1
        return self.microbatches.count, self.microbatches.group_size

    @property
    def source(self) -> str:
        """The file that the config came from, or "config" if it came from a mapping. Messages start with this name."""
        return self._source

    def to_dict(self) -> dict[str, Any]:
        """Returns the config as plain data, with durations in steps and with defaults left out.

        Example:
            >>> import learners
            >>> config = learners.load_config({"steps_per_epoch": 50, "total_steps": "4 epochs", "rules": []})
            >>> config.to_dict()
            {'total_steps': 200, 'steps_per_epoch': 50, 'rules': []}
        """
        plain: dict[str, Any] = to_plain(self)
        return plain

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the config as a YAML file, from which `load_config` reads an equal config.

        Args:
            path: the file to write. If it exists, it is overwritten.

        Example:
            >>> import learners
            >>> config = learners.load_config("default", ["total_steps=1000"])
            >>> config.save("resolved.yaml")
            >>> learners.load_config("resolved.yaml") == config
            True
        """
        with open(path, "w", encoding="utf-8") as file:
            file.write(OmegaConf.to_yaml(escape_references(self.to_dict())))

    def __eq__(self, other: object) -> bool:
        # Only the keys are compared. pydantic would also compare `_source`.
        return self is other or (isinstance(other, Config) and self.__dict__ == other.__dict__)

    def __hash__(self) -> int:
        # Some fields are dicts, which have no hash. It is enough that equal configs hash alike.
        return hash((len(self.rules), *sorted(self.learners)))
