"""What the library knows about each optimizer: the role of each array of its state, and its traits.

A *role* says what an array means, which decides how it is stored, sharded and migrated. A *trait* is a fact about an
optimizer's behaviour that its signature does not show. For example, Adam is `elementwise`, while LAMB is not, since it
takes the norm of a whole leaf. The table at the end of this file declares the traits of the built-in optimizers.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import optax

Role = Literal["moment", "second_moment", "weights", "factor", "split_factor", "counter", "tally", "other"]
"""
- `moment`: a signed running average of gradients or updates. `state_dtype` may narrow it.
- `second_moment`: a running average of their squares or sizes.
- `weights`: a copy of the weights. State updates reach it, and a new one starts from the weights.
- `factor`: a matrix of statistics. It is not laid out like its leaf, whatever its shape.
- `split_factor`: a factor that is split over every axis of the mesh.
- `counter`: a count of steps.
- `tally`: a count for the metrics, which outlasts a reset.
- `other`: anything else, such as a step size, a starting point, or a sum that never decays and so needs its digits.
"""

# optax uses these field names in the same sense throughout.
_FIELDS_BY_ROLE: dict[Role, str] = {
    "moment": "mu m m1 m2 trace ema exp_avg grad_sum g previous_gradient prev_updates",
    "second_moment": "nu nu_max n v v_row v_col e_g e_x exp_avg_sq",
    "weights": "z cache",
    "counter": "count",
    "split_factor": "left_factor right_factor left_basis right_basis",
}
_ROLE_BY_FIELD = {field: role for role, fields in _FIELDS_BY_ROLE.items() for field in fields.split()}
# These state classes use a field name in another sense.
_ROLE_BY_CLASS_AND_FIELD: dict[tuple[str, str], Role] = {
    ("ScaleByAdanState", "v"): "moment",
    ("ScaleBySM3State", "mu"): "other",
    ("ScaleBySM3State", "nu"): "moment",
}


def of_optax_state(state: optax.OptState, outer: Role | None = None) -> Iterator[Role | None]:
    """Yields a role for each array of an optax state, in the order of `jax.tree.leaves`.

    The role follows from the name of the innermost field around the array, and applies if the array is kept for a
    parameter. It is None within a state class that is neither optax's nor this library's. `outer` is the role of the
    field in which `state` itself lies.
    """
    for node in jax.tree.leaves(state, is_leaf=_is_named_tuple):
        if not _is_named_tuple(node):
            yield outer
            continue
        for field, value in zip(node._fields, node, strict=True):
            yield from of_optax_state(value, _role_of_field(type(node), field))


def _role_of_field(state_class: type, field: str) -> Role | None:
    if not state_class.__module__.startswith(("optax.", "learners.optimizers.")):
        return None
    usual_role = _ROLE_BY_FIELD.get(field, "other")
    return _ROLE_BY_CLASS_AND_FIELD.get((state_class.__name__, field), usual_role)


def _is_named_tuple(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """How an optimizer or a transformation behaves.

    Each default is the careful value. A `couples_leaves` or `tracks_weights` of None is inferred from the state.
    """

    family: str | None = None
    """Optimizers of one family have states that mean the same, so each can restore the others' from a checkpoint."""
    elementwise: bool = False
    """An element's update depends on that element alone, and on no random draw."""
    couples_leaves: bool | None = None
    """A leaf's update depends on other leaves, so the state is valid only for the very leaves that produced it."""
    tracks_weights: bool | None = None
    """The update leads to a point that is computed from the state, so nothing else may move the weights."""
    needs_loss: bool | None = None
    """`update` takes the loss as `value=`."""
    wants_matrices: bool = False
    """The optimizer cannot update vectors and scalars."""
    stays_finite: bool = False
    """With ordinary arguments, the optimizer cannot turn finite gradients into a NaN or an infinity."""
    finite_below: float = 0
    """The norm of the gradients up to which the results stay finite, on weights of an ordinary size."""
    evaluation_weights: str | None = None
    """The field of the state that holds the weights to evaluate."""
    roles: tuple[tuple[str, Role], ...] = ()
    """The role of each field of the state. optax's own state classes need no entry."""
    serves_stacks: bool = False
    """A stack can be passed as one array: each layer gets the update it would get alone, and the state is stacked."""
    gathers_updates: bool = False
    """Replicas share the work on the matrices, and gather the results."""
    fuses_selects: bool = True
    """The compiler can select between the results and the old values without storing both."""
    draws_noise: bool = False
    """The update holds random noise."""
    seeds_moments: bool = False
    """The moments may start at a value other than 0."""
    subtracts_moments: bool = False
    """A variance is computed as a difference of moments, which rounding could make negative."""
    has_adam_moments: bool = False
    """A running mean of the gradients is divided by the root of their running mean square, as in `scale_by_adam`."""
    unbounded_in: tuple[str, ...] = ()
    """The values of `state_dtype` whose rounding errors make the updates several times too large."""
    estimates_curvature: bool = False
    """The optimizer learns from the differences between gradients, and so needs the loss's unchanged gradients."""
    bounds_weights: bool = False
    """The update is cut short at a bound on the weights, which a larger step would cross."""
    searches: bool = False
    """`update` takes `value_fn=`, and scales the update by a line search."""
    is_real: bool = False
    """The optimizer orders numbers, or squares them without a conjugate, so it is wrong for complex ones."""
    fixed_arguments: tuple[str, ...] = ()
    """Arguments that cannot follow a schedule, because they only seed the state or are part of its meaning."""

    # The sign of the update, which `config/signs.py` checks. `register` takes none of these.
    turns_sign: bool | None = None
    """The update has the opposite sign to the input, unless an argument such as `flip_sign` says otherwise.

    If this is None, the sign is turned by a factory that takes a learning rate, or wraps one that turns the sign.
    """
    has_optional_rate: bool = False
    """`learning_rate` may be None, and then the sign is not turned."""
    expects_gradients: bool = False
    """The input is meant to be gradients, so the chain must turn the sign somewhere.

    A chain without such a transformation, like `identity`, may be meant to pass on updates that its caller computed.
    """
    discards_updates: bool = False
    """The update is 0, and so has no sign."""
    wraps_line_search: bool = False
    """The inner transformation is a line search, which only scales an update whose sign is already turned."""


SIGNED_FACTORS = ("step_size", "step_size_fn", "scale_factor", "global_scale", "trust_coefficient")
"""The arguments that multiply the update as they are written, so that a negative value turns its sign."""
SIGN_SWITCH = "flip_sign"
"""The argument that, if false, keeps a learning rate from turning the sign."""

_PREFIXES_THAT_EXPECT_GRADIENTS = ("scale_by_", "trace", "clip", "add_", "adadelta")
_TABLE: dict[str, Traits] = {}


def is_built_in(name: str) -> Traits:
    """Returns the traits of a built-in optimizer or transformation.

    One that the table does not list works on each leaf by itself, and on the leaf as a whole.
    """
    if name in _TABLE:
        return _TABLE[name]
    return Traits(
        family=name.removeprefix("scale_by_"),
        couples_leaves=False,
        tracks_weights=False,
        needs_loss=False,
        turns_sign=_turns_sign_by_name(name),
        expects_gradients=name.startswith(_PREFIXES_THAT_EXPECT_GRADIENTS),
    )


def registered(name: str, **declared: Any) -> Traits:
    """Returns the traits of a user's optimizer: the declared ones, and what follows from them and from the name."""
    if declared.get("elementwise"):
        declared.setdefault("couples_leaves", False)
    return Traits(**declared, turns_sign=_turns_sign_by_name(name))


def _turns_sign_by_name(name: str) -> bool | None:
    """Applies optax's convention that a `scale_by_*` keeps the sign, even if it takes a learning rate."""
    return False if name.startswith("scale_by_") else None


def _declare(names: str, **traits: Any) -> None:
    """Sets these traits for each of the names, which are separated by white space."""
    for name in names.split():
        _TABLE[name] = dataclasses.replace(is_built_in(name), **traits)


_SCHEDULE_FREE = "schedule_free schedule_free_adamw schedule_free_sgd"

_declare("adamw nadam nadamw", family="adam")
_declare("adamaxw", family="adamax")
_declare("scale_by_belief", family="adabelief")
_declare("scale_by_factored_rms", family="adafactor")
_declare("scale_by_rss", family="adagrad")
_declare("scale_by_rms scale_by_stddev", family="rmsprop")
_declare("trace", family="sgd")

_declare(
    """adam adamw nadam nadamw scale_by_adam adamax adamaxw scale_by_adamax amsgrad scale_by_amsgrad radam
    scale_by_radam rmsprop scale_by_rms lion scale_by_lion sgd trace sign_sgd scale_by_sign clip add_decayed_weights
    scale scale_by_learning_rate scale_by_schedule identity set_to_zero zero_nans keep_params_nonnegative masked
    with_extra_args_support reduce_on_plateau""",
    elementwise=True,
    stays_finite=True,
)
_declare(
    f"""acprop scale_by_acprop adabelief scale_by_belief adadelta scale_by_adadelta adagrad scale_by_rss adan
    scale_by_adan ademamix scale_by_ademamix simplified_ademamix scale_by_simplified_ademamix adopt scale_by_adopt
    apply_every cocob scale_by_cocob ema madgrad scale_by_madgrad optimistic_adam optimistic_adam_v2
    optimistic_gradient_descent scale_by_optimistic_gradient rprop scale_by_rprop scale_by_stddev signum yogi
    scale_by_yogi split_real_and_imaginary {_SCHEDULE_FREE}""",
    elementwise=True,
)
_declare(
    """prodigy dadapt_adamw lbfgs scale_by_lbfgs dog dowg mechanize momo momo_adam sam flatten clip_by_global_norm
    normalize normalize_by_update_norm polyak_sgd scale_by_polyak""",
    couples_leaves=True,
)
_declare(f"cocob scale_by_cocob madgrad scale_by_madgrad mechanize sam {_SCHEDULE_FREE}", tracks_weights=True)
_declare("polyak_sgd scale_by_polyak momo momo_adam reduce_on_plateau", needs_loss=True)
_declare("scale_by_backtracking_linesearch scale_by_zoom_linesearch", searches=True, couples_leaves=True)
_declare("keep_params_nonnegative", bounds_weights=True)
_declare("scale_by_stddev", subtracts_moments=True)
_declare(
    """adam adamw nadam nadamw scale_by_adam radam scale_by_radam lamb amsgrad scale_by_amsgrad optimistic_adam_v2
    ademamix scale_by_ademamix dadapt_adamw momo_adam prodigy""",
    has_adam_moments=True,
)
_declare("adabelief scale_by_belief simplified_ademamix scale_by_simplified_ademamix", unbounded_in=("int8",))
_declare("ademamix scale_by_ademamix dadapt_adamw prodigy", unbounded_in=("float16",))
_declare("lbfgs scale_by_lbfgs", estimates_curvature=True)
_declare("rmsprop scale_by_rms scale_by_stddev yogi scale_by_yogi", seeds_moments=True)
_declare("add_noise noisy_sgd", draws_noise=True)
_declare("clip_by_global_norm muon normuon soap", stays_finite=True)
_declare(
    f"adabelief scale_by_belief adagrad scale_by_rss ademamix scale_by_ademamix lamb {_SCHEDULE_FREE}",
    finite_below=1e5,
)
_declare("fromage lars sm3", finite_below=1e5)
# Adafactor divides by the root of a row's share of the mean square. For a row of zeros that share is 1e-30 / norm²,
# which must not underflow.
_declare("adafactor scale_by_factored_rms", finite_below=8e3)

_ELEMENTWISE = " ".join(name for name, traits in _TABLE.items() if traits.elementwise)
_declare(_ELEMENTWISE, serves_stacks=True)
_declare("clip_by_global_norm muon normuon soap", serves_stacks=True)
_declare("zero_nans", serves_stacks=False)  # it keeps a flag for each leaf
_declare("soap galore scale_by_galore", fuses_selects=False)  # their results come out of a branch
_declare("momo", fuses_selects=False)  # sums over its new moments lie between these and the new weights
_declare("muon normuon soap", wants_matrices=True)
_declare("muon normuon", gathers_updates=True, fixed_arguments=("ns_coeffs",))

_declare(
    """adadelta scale_by_adadelta adopt scale_by_adopt clip cocob scale_by_cocob dadapt_adamw galore scale_by_galore
    keep_params_nonnegative madgrad scale_by_madgrad mechanize momo_adam prodigy rprop scale_by_rprop sm3 scale_by_sm3
    muon normuon soap scale_by_distance_over_gradients simplified_ademamix scale_by_simplified_ademamix""",
    is_real=True,
)

_declare(_SCHEDULE_FREE, fixed_arguments=("b1",))
_declare("rprop scale_by_rprop", fixed_arguments=("learning_rate",))
_declare("mechanize", fixed_arguments=("s_init",))
_declare("prodigy dadapt_adamw", fixed_arguments=("estim_lr0",))
_declare("adagrad scale_by_rss scale_by_yogi", fixed_arguments=("initial_accumulator_value",))
_declare("rmsprop scale_by_rms scale_by_stddev", fixed_arguments=("initial_scale",))
_declare("dog", fixed_arguments=("init_step",))
_declare("dowg", fixed_arguments=("init_estim_sq_dist",))
_declare("scale_by_distance_over_gradients", fixed_arguments=("reps_rel",))

_declare("scale_by_learning_rate scale_by_cocob scale_by_madgrad", turns_sign=True)  # despite their names
_declare("adadelta scale_by_learning_rate", has_optional_rate=True)
_declare("set_to_zero", discards_updates=True)
_declare("lbfgs", wraps_line_search=True)
