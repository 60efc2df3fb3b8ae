"""Every key of a config. The attribute docstrings become the descriptions in the JSON Schema."""

import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import pydantic
from omegaconf import OmegaConf

from learners.config import pairs, trial, values
from learners.config.arguments import read_chain, read_constraint, read_scalar
from learners.config.calls import Chain, Constraint, Scalar, counts_snapshots, to_plain
from learners.config.references import escaped
from learners.config.selector import Boolean, FrozenDict, Regex, Section, Selector, freeze, reader
from learners.config.values import Bounds, Scope
from learners.errors import suggest
from learners.optimizers import state_dtypes


class Named(pydantic.BaseModel, extra="allow"):
    """An optimizer or a schedule from the registry, with its arguments."""

    name: str


class InputReference(pydantic.BaseModel, extra="forbid"):
    """One of `inputs`, times a number or a schedule."""

    input: str
    times: float | str | Named = 1


class NamedConstraint(Selector, extra="allow"):
    """A selector, with a constraint from the registry and its arguments."""

    name: str


def _timed(read: Callable[[Any, Scope], Any], json_type: Any) -> pydantic.PlainValidator:
    def validate(raw: Any, info: pydantic.ValidationInfo) -> Any:
        return read(raw, (info.context or {})["scope"])

    return reader(validate, json_type)


def _number(bounds: Bounds) -> pydantic.PlainValidator:
    return reader(lambda raw: bounds.check(values.number(raw)), float | str)


def _scalar(bounds: Bounds) -> pydantic.PlainValidator:
    return _timed(lambda raw, scope: read_scalar(raw, scope, bounds), float | str | Named | InputReference)


def _read_limit(raw: Any, scope: Scope) -> Scalar | None:
    limit = None if values.is_none(raw) else read_scalar(raw, scope, Bounds(0, open_low=True))
    return None if limit == math.inf else limit


def _read_total(raw: object, scope: values.Scope) -> int:
    if isinstance(raw, str) and "%" in raw:
        raise ValueError("it is what `%` refers to. Give it in steps or in epochs.")
    return scope.steps(raw, least=1)


def _read_period(raw: Any, scope: Scope) -> Scalar:
    return read_scalar(raw, scope, values.NON_NEGATIVE) if isinstance(raw, Mapping) else scope.steps(raw, 1)


def _read_decay(raw: Any, info: pydantic.ValidationInfo) -> Scalar:
    timing = {key: info.data[key] for key in ("start_step", "period") if key in info.data}
    return read_scalar(raw, (info.context or {})["scope"], values.UNIT, **timing)


def _read_axes(raw: Any) -> tuple[str, ...]:
    if values.is_none(raw):
        return ()
    axes = tuple(raw) if isinstance(raw, list) else (raw,)
    if not all(isinstance(axis, str) for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(f"expected the name of a mesh axis, or a list of different ones; got {raw!r}.")
    return axes


def _read_offload(raw: Any) -> bool:
    return raw == "pinned_host" or (not values.is_none(raw) and values.boolean(raw))


def _known_learner(name: str, info: pydantic.ValidationInfo) -> str:
    known = (info.context or {})["learners"]
    if name not in known:
        raise ValueError(f"there is no learner '{name}'. {suggest(name, known)}")
    return name


def _switch(raw: Any) -> Any:
    """`true` asks for a section with its defaults."""
    if isinstance(raw, bool):
        return {} if raw else None
    return raw


_FROZEN = pydantic.AfterValidator(freeze)
Count = Annotated[int, reader(lambda raw: values.integer(raw, least=1), int | str)]
Axis = Annotated[int, reader(lambda raw: values.integer(raw), int | str)]
StepNumber = Annotated[int, _timed(lambda raw, scope: scope.steps(raw), int | str)]
Period = Annotated[int, _timed(lambda raw, scope: scope.steps(raw, 1), int | str)]
ScheduledPeriod = Annotated[Scalar, _timed(_read_period, int | str | Named | InputReference)]
Fraction = Annotated[Scalar, _scalar(values.UNIT)]
Positive = Annotated[Scalar, _scalar(values.POSITIVE)]
NonNegative = Annotated[Scalar, _scalar(values.NON_NEGATIVE)]
Limit = Annotated[Scalar | None, _timed(_read_limit, float | str | Named | InputReference | None)]
FloatType = Annotated[str, reader(values.float_type, str)]
StateType = Annotated[str, reader(values.state_type, str)]
Rounding = Literal["nearest", "stochastic"]
MeshAxes = Annotated[tuple[str, ...], reader(_read_axes, str | list[str] | None)]
Offload = Annotated[bool, reader(_read_offload, bool | str)]
LearnerName = Annotated[str, pydantic.AfterValidator(_known_learner)]
UpdateType = Literal["all", "optimizer", "state", "none"]


class Stack(Section):
    match: Regex
    """A regex for a whole prefix of the paths. Each layer's number follows it."""
    axis: Axis = 0
    """The axis along which the layers lie."""
    exclude: Regex | None = None
    """A regex for the whole paths of leaves that the layers share."""
    collection: str | None = None
    """The one collection that it applies to, for models whose collections are stacked along different axes."""
    optional: Boolean = False
    """Whether the model may have no such stack."""


class Rule(Selector):
    learner: LearnerName | None = None
    """The learner that optimizes the leaves."""
    update: Annotated[UpdateType, pydantic.BeforeValidator(lambda raw: "none" if values.is_none(raw) else raw)] = "all"
    """What may change the leaves: the optimizer, state updates, both or neither."""

    def conflicts(self) -> list[tuple[str, str]]:
        if self.learner is not None and self.update in ("state", "none"):
            return [("learner", f"no optimizer runs under `update: {self.update}`. Remove one of the two.")]
        return []


class Lookahead(Section):
    period: Period = 5
    """The learner's updates between two slow steps."""
    step_size: Fraction = 0.5
    """How far the slow weights move towards the fast ones."""
    sync: Boolean = True
    """Whether the fast weights restart from the slow ones."""
    momentum: Annotated[Scalar, _scalar(values.BELOW_ONE)] = 0
    """Nesterov momentum for the slow step."""
    axis_name: MeshAxes = pydantic.Field(default_factory=tuple)
    """The axis of independent workers, whose slow weights move towards the mean of their fast ones (DiLoCo)."""


class Kfac(Section):
    damping: Positive = 0.03
    """Added to every eigenvalue of the curvature."""
    factor_decay: Fraction = 0.95
    """The decay of the factors' running averages."""
    factor_period: ScheduledPeriod = 1
    """Updates between two estimates of the factors."""
    inverse_period: ScheduledPeriod = 10
    """Updates between two eigendecompositions."""
    kl_clip: Limit = 0.001
    """Bounds a step's size as the curvature measures it; null turns that off."""
    max_factor_size: Count = 4096
    """The most rows that a factor may have."""


class IndependentDecay(Selector):
    rate: Fraction
    """The share of each weight that an update takes away while the learning rate is at its peak."""
    cautious: Boolean = False
    """Decays only the elements whose update points towards 0."""


def _rate_alone(raw: Any) -> Any:
    is_rate = not isinstance(raw, Mapping) or "name" in raw or "input" in raw
    return {"rate": raw} if is_rate and raw is not None else raw


class Learner(Section):
    optimizer: Annotated[Chain, _timed(read_chain, Named | list[Named])]
    """One optax factory with its arguments, or a list of them."""
    clip_global_norm: Limit = None
    """Clips the norm of this learner's gradients."""
    lookahead: Annotated[Lookahead | None, pydantic.BeforeValidator(_switch)] = None
    kfac: Annotated[Kfac | None, pydantic.BeforeValidator(_switch)] = None
    independent_decay: Annotated[IndependentDecay | None, pydantic.BeforeValidator(_rate_alone)] = None
    """Weight decay that follows the learning rate's schedule, but not its size."""
    reuse_gradient: Boolean = False
    """Takes the gradient from the last line search. Only for a loss and a batch that are the same on every step."""
    start_step: StepNumber = 0
    """The first step on which it runs."""
    stop_step: Period | None = None
    """The first step on which it no longer runs."""
    period: Period = 1
    """It runs on every `period`-th step."""
    state_dtype: StateType | None = None
    """The type in which moments are stored: float32 by default, a narrower floating-point type, or int8."""
    rounding: Rounding = "stochastic"
    """How results get into half-precision weights and narrow moments."""
    master_weights: Boolean = False
    """Keeps a float32 copy of half-precision leaves."""
    offload: Offload = False
    """Keeps its state in pinned host memory."""
    optional: Boolean = False
    """Whether it may own no leaf."""

    @property
    def rounds_weights_stochastically(self) -> bool:
        """Master weights keep what rounding loses, so there the nearest is the best."""
        return self.rounding == "stochastic" and not self.master_weights

    @property
    def workers(self) -> tuple[str, ...]:
        """The axes along which its slow steps are shared."""
        return self.lookahead.axis_name if self.lookahead else ()

    @property
    def narrows_state(self) -> bool:
        """By its own key, or by an argument such as `mu_dtype`."""
        return self.state_dtype is not None or any(link.narrowing_arguments() for link in self.optimizer.walk())

    def conflicts(self) -> list[tuple[str, str]]:
        found = [("optimizer", cause) for cause in trial.why_it_climbs(self.optimizer)]
        if any(link.searches for link in self.optimizer.links[:-1]):
            found.append(
                ("optimizer", "a line search must be the last link, or the step would not be the one it found.")
            )
        obstacle = trial.why_not_narrowed(self.optimizer) if state_dtypes.has_codes(self.state_dtype) else None
        if obstacle:
            found.append(("state_dtype", f"{self.state_dtype} cannot be used: {obstacle}"))
        if self.stop_step is not None and self.stop_step <= self.start_step:
            found.append(("stop_step", f"must come after start_step ({self.start_step}), or the learner never runs."))
        if self.workers and (self.start_step or self.stop_step or self.period != 1):
            cause = "a worker that skips a step would leave its phase later than the others, and miss a sync"
            found.append(("lookahead", f"{cause}. Leave out `start_step`, `stop_step` and `period`, or `axis_name`."))
        tracker = self.optimizer.first_with("tracks_weights")
        for key in ("lookahead", "independent_decay"):
            if tracker and getattr(self, key):
                found.append((key, f"{tracker} keeps its own track of the weights, which {key} would break."))
        for schedule in self.optimizer.rate_schedules if self.independent_decay else ():
            if not schedule.peak:
                fix = "Use a built-in schedule that never rises above its `peak_value` or `init_value`."
                found.append(("independent_decay", f"the arguments of {schedule.name} do not tell its peak. {fix}"))
        if self.kfac and self.kfac.kl_clip is not None and self.optimizer.rate is None:
            found.append(
                ("kfac", "`kl_clip` needs an optimizer with a `learning_rate`. Add one, or set `kl_clip: null`.")
            )
        return found


class LrScale(Selector):
    scale: NonNegative | None = None
    """Multiplies the update."""
    layer_decay: Positive | None = None
    """Multiplies the update once for each layer between the leaf and the last layer."""
    stack_axis: Axis | None = None
    """The axis along which one array stacks the layers. Without it, `match` needs a group named `layer`."""

    def conflicts(self) -> list[tuple[str, str]]:
        if self.layer_decay is None:
            if self.stack_axis is not None:
                return [("stack_axis", "has no effect without `layer_decay`.")]
            return [("scale", "give `scale`, `layer_decay` or both.")] if self.scale is None else []
        if ("layer" in re.compile(self.match).groupindex) == (self.stack_axis is not None):
            return [("layer_decay", r"needs either a group (?P<layer>\d+) in `match`, or `stack_axis`.")]
        return []


class Spike(Section):
    watch: tuple[Literal["grad_norm", "loss"], ...] = ("grad_norm",)
    """What may not leap: each learner's gradient norm, the loss, or both."""
    deviations: Positive = 6.0
    """How many standard deviations above its running mean a watched value may lie."""
    decay: Fraction = 0.99
    """The decay of the running mean and variance."""
    warmup_steps: StepNumber = 20
    """Updates to watch before any is judged."""
    patience: Period = 10
    """After this many spikes in a row, a high value is taken for the new normal."""

    def conflicts(self) -> list[tuple[str, str]]:
        return [] if self.watch else [("watch", "names nothing. Write [grad_norm], [loss] or both, or `spike: false`.")]


class Skip(Section):
    nonfinite: Boolean = True
    """Skips a step that would store a NaN or an infinity."""
    max_norm: Limit = None
    """Skips a step whose gradient norm is above this."""
    spike: Annotated[Spike | None, pydantic.BeforeValidator(_switch)] = None


_SCALES = Bounds(0, 1e38, open_low=True)


class LossScale(Section):
    init: Annotated[float, _number(_SCALES)] = 65536
    """The first scale."""
    growth_period: Period = 2000
    """After this many good steps in a row, the scale is multiplied by `factor`."""
    factor: Annotated[float, _number(Bounds(1, 1e38, open_low=True))] = 2
    """An overflow divides the scale by it."""


def _read_loss_scale(raw: Any, info: pydantic.ValidationInfo) -> LossScale | float | None:
    if isinstance(raw, Mapping) or raw == "dynamic":
        return LossScale.model_validate({} if raw == "dynamic" else raw, context=info.context)
    try:
        return None if raw is None else _SCALES.check(values.number(raw))
    except ValueError:
        raise ValueError(f"expected `dynamic`, a positive number or a mapping; got {raw!r}.") from None


class Microbatches(Section):
    count: Count
    """How many parts."""
    group_size: Count = 1
    """So many consecutive rows stay together."""


def _read_microbatches(raw: Any, info: pydantic.ValidationInfo) -> Microbatches | int:
    if isinstance(raw, Mapping):
        return Microbatches.model_validate(raw, context=info.context)
    return values.integer(raw, least=1)


def _read_calls(raw: Any, scope: Scope) -> Scalar:
    return read_scalar(raw, scope, values.NON_NEGATIVE) if isinstance(raw, Mapping) else values.integer(raw, least=1)


class Sam(Section):
    rho: NonNegative = 0.05
    """How far the weights are moved uphill for the second gradient."""
    adaptive: Boolean = False
    """Measures that distance relative to each weight's size."""


class Average(Selector):
    period: Period = 1
    """The copy moves on every `period`-th step."""
    start_step: StepNumber = 0
    """The first step on which the copy moves."""
    decay: Annotated[Scalar, reader(_read_decay, float | str | Named | InputReference)]
    """The weight of the old copy; 0 makes a hard copy."""
    before_start: Literal["hold", "copy"] | None = None
    """Whether the copy waits for `start_step`, or tracks the live leaves until then. It tracks unless `decay` is 0."""
    follows: LearnerName | None = None
    """Counts this learner's updates as its steps."""
    init: Literal["copy", "zeros"] = "copy"
    """The copy's first value."""
    debias: Boolean = False
    """Gives the first value no weight."""
    collections: Literal["average", "copy", "live"] = "average"
    """What becomes of leaves outside `params`."""
    dtype: FloatType | None = None
    """The type in which the copy is stored; float32 by default."""
    rounding: Rounding = "stochastic"
    """How the copy gets into a half-precision `dtype`."""
    offload: Offload = False
    """Keeps the copy in pinned host memory."""

    @property
    def tracks_until_start(self) -> bool:
        """With a decay of 0, one that tracked would be the live weights for good."""
        default = "hold" if self.decay == 0 else "copy"
        return self.start_step > 1 and (self.before_start or default) == "copy"

    def conflicts(self) -> list[tuple[str, str]]:
        if self.before_start == "copy" and self.start_step == 0:
            return [("before_start", "has no effect without `start_step`.")]
        own = dict(getattr(self.decay, "arguments", ())) if counts_snapshots(self.decay) else {}
        for key in ("start_step", "period"):
            if own.get(key, getattr(self, key)) != getattr(self, key):
                return [("decay", f"it counts the average's own snapshots. Give `{key}` to the average alone.")]
        return []


class ShardingRule(Selector):
    spec: tuple[MeshAxes, ...]
    """For each axis of the leaf: a mesh axis, a list of them, or null."""


class Sharding(Section):
    rules: tuple[ShardingRule, ...] = ()
    """For leaves that bring no sharding of their own; the first that fits applies."""
    state_axes: MeshAxes = pydantic.Field(default_factory=tuple)
    """Mesh axes over which optimizer state and averages are split as well (ZeRO-1)."""


class Metrics(Section):
    update_norm: Boolean = False
    """Reports the norm of each learner's update."""
    param_norm: Boolean = False
    """Reports the norm of each learner's leaves."""
    per_leaf: Boolean = False
    """Reports the gradient norm, and the norms asked for above, for each leaf too."""


class Config(Section):
    """A validated config, as `load_config` returns it.

    Its keys are attributes. It is immutable, and equal to any other that means the same.

    Example:
        >>> import learners
        >>> config = learners.load_config({"total_steps": 200, "rules": [{"update": "none"}]})
        >>> config.to_dict()
        {'total_steps': 200, 'rules': [{'update': 'none'}]}
        >>> config.save("frozen.yaml")
        >>> learners.load_config("frozen.yaml") == config
        True
    """

    vars: Annotated[dict[str, Any], _FROZEN] = pydantic.Field(default_factory=FrozenDict)
    """Free values, to be used as ${vars.name}."""
    total_steps: Annotated[int, _timed(_read_total, int | str)] | None = None
    """Lets a duration be written `5%`. It may itself be `90 epochs`."""
    steps_per_epoch: Count | None = None
    """Lets a duration be written `2 epochs`."""
    updates_per_epoch: Count | None = None
    """Takes the place of `steps_per_epoch` beside `accumulate`, where an update has several batches."""
    inputs: Annotated[dict[str, Annotated[float, _number(values.FINITE)]], _FROZEN] = pydantic.Field(
        default_factory=FrozenDict
    )
    """Hyperparameters that are given at run time, with their defaults. {input: NAME} reads one."""
    stacks: tuple[Stack, ...] | None = None
    """Scanned layers, which selectors then see one by one, as in the unrolled model. [] says that there are none."""
    rules: tuple[Rule, ...]
    """The first rule that fits a leaf owns it."""
    learners: Annotated[dict[str, Learner], _FROZEN] = pydantic.Field(default_factory=FrozenDict)
    lr_scales: tuple[LrScale, ...] = ()
    """Multiply a leaf's update; all that fit apply."""
    constraints: tuple[Annotated[Constraint, _timed(read_constraint, NamedConstraint)], ...] = ()
    """Act on a trained leaf after each update; all that fit apply, in order."""
    loss_scale: Annotated[LossScale | float | None, reader(_read_loss_scale, LossScale | float | str | None)] = None
    """For float16 models: `dynamic`, a number, or the settings of a dynamic scale."""
    clip_global_norm: Limit = None
    """Clips the norm of all trainable gradients."""
    skip: Skip = pydantic.Field(default_factory=Skip.model_construct)
    microbatches: Annotated[Microbatches | int, reader(_read_microbatches, Microbatches | int | str)] = 1
    """`step` splits its batch into this many parts, and makes one update from them."""
    accumulate: Annotated[Scalar, _timed(_read_calls, int | str | Named | InputReference)] = 1
    """Makes one update from this many calls."""
    sam: Annotated[Sam | None, pydantic.BeforeValidator(_switch)] = None
    averages: Annotated[dict[str, Average], _FROZEN] = pydantic.Field(default_factory=FrozenDict)
    """Named slow copies: EMAs, target networks, SWA."""
    sharding: Sharding = pydantic.Field(default_factory=Sharding.model_construct)
    metrics: Metrics = pydantic.Field(default_factory=Metrics.model_construct)

    _source: str = "config"

    def conflicts(self) -> list[tuple[str, str]]:
        return list(pairs.conflicts(self))

    @property
    def parts_of_a_batch(self) -> tuple[int, int]:
        """The number of microbatches, and of the consecutive rows that stay together."""
        given = self.microbatches
        return (given, 1) if isinstance(given, int) else (given.count, given.group_size)

    @property
    def source(self) -> str:
        """The file that it came from, for messages."""
        return self._source

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with durations in steps and defaults left out."""
        plain: dict[str, Any] = to_plain(self)
        return plain

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a YAML file that `load_config` reads back equal."""
        with open(path, "w", encoding="utf-8") as file:
            file.write(OmegaConf.to_yaml(escaped(self.to_dict())))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Config) and self.__dict__ == other.__dict__)

    def __hash__(self) -> int:
        return hash((len(self.rules), *sorted(self.learners)))
