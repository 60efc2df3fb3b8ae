"""Rebuilds a power EMA of any width after a run, from the stored ones (Karras et al. 2024, arXiv 2312.02696, 3.2).

An average is a weighted sum of the snapshots that it took, and its *profile* is the weight that it gives to each.
Least squares finds the mixture of the stored averages whose profile is nearest to that of the requested width.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import Manifest, Record, Request
from learners.checkpoint.migration.record_index import RecordIndex
from learners.checkpoint.storage.store import Folder, Store
from learners.core.arrays.numerics import upcast_dtype
from learners.core.parts import averages
from learners.core.plan import PARAMS, LeafKey
from learners.core.state import AVERAGE, AverageState, Slot
from learners.errors import CheckpointError, Damaged
from learners.optimizers.schedules import power_ema_exponent

_TOLERANCE = 0.03
"""How far the mixture's profile may lie from the requested one, relative to the norm of that one."""


class _Profile(NamedTuple):
    """The weights of a power EMA. With T snapshots and the exponent e, snapshot t weighs (e + 1) t^e / T^(e + 1)."""

    num_snapshots: int
    exponent: float


class _StoredEma(NamedTuple):
    """One power EMA in one stored step."""

    step: Folder
    name: str
    profile: _Profile
    period: int
    missed_snapshots: int
    """How many snapshots had been due before it began."""
    copies: dict[LeafKey, Record]


class Mixture:
    """A weighted sum of stored power EMAs that stands in for one of another width.

    Attributes:
        average: the name of the first power EMA in the last step. The mixture has the same leaves as this *base*.
    """

    def __init__(self, store: Store, step: Folder, width: float) -> None:
        try:
            exponent = power_ema_exponent(width)
        except ValueError as error:
            raise CheckpointError(f"ema_width: {error}.") from None
        last_manifest = store.manifest(step)
        emas = _emas_up_to(store, step, last_manifest)
        self._store = store
        self._base = emas[0]
        self.average = self._base.name
        base_config = last_manifest.config["averages"][self.average]
        self._averages_all_collections = base_config.get("collections", "average") == "average"

        emas = [ema for ema in emas if _can_mix(ema, self._base)]
        target = _Profile(self._base.profile.num_snapshots, exponent)
        shares, relative_error = _fit_shares([ema.profile for ema in emas], target)
        if relative_error > _TOLERANCE:
            num_steps = len({ema.step for ema in emas})
            raise CheckpointError(
                f"ema_width: too few steps are stored for a width of {width:g}. The {len(emas)} power EMAs in "
                f"{num_steps} steps would weigh the run {relative_error:.0%} wrong, and {_TOLERANCE:.0%} is allowed. "
                "Ask for one nearer to the stored ones; or save more often, keep all steps, and track two widths."
            )

        # The shares add up to 1, so the mixture is the base plus each other EMA's share of its difference from it.
        self._shares_by_step: dict[Folder, list[tuple[_StoredEma, float]]] = defaultdict(list)
        for ema, share in zip(emas[1:], shares[1:].tolist(), strict=True):
            self._shares_by_step[ema.step].append((ema, share))

    def read(self, request: Request) -> Any:
        """Returns the mixture for one leaf of `average`. It holds that leaf's copies from one step at a time."""
        key = request.record.key
        stored_dtype = request.record.type
        is_in_averaged_collection = key[0] == PARAMS or self._averages_all_collections
        if not jnp.issubdtype(stored_dtype, jnp.inexact) or not is_in_averaged_collection:
            return self._store.read(self._base.step, [request])[0]  # such a leaf is copied, not averaged

        request = request._replace(dtype=upcast_dtype(stored_dtype))
        (base,) = self._store.read(self._base.step, [request])
        mixed = base
        for step, shares in self._shares_by_step.items():
            with _refusing_damage():
                copies = self._store.read(step, [request._replace(record=ema.copies[key]) for ema, _ in shares])
            mixed = mixed + sum(share * (copy - base) for (_, share), copy in zip(shares, copies, strict=True))
        return mixed


@contextlib.contextmanager
def _refusing_damage() -> Iterator[None]:
    """Turns damage into a plain error.

    The caller would otherwise blame the last step for an older step's damage, and return an earlier average.
    """
    try:
        yield
    except Damaged as error:
        raise CheckpointError(f"{error} Move that step away, to do without it.") from None


def _emas_up_to(store: Store, last_step: Folder, last_manifest: Manifest) -> list[_StoredEma]:
    """Returns the power EMAs in the last step, and then those in all older steps."""
    emas = list(_emas_in_step(store, last_step, last_manifest))
    if not emas:
        raise CheckpointError(
            f"{store.path(last_step)} holds no average with `decay: {{name: power_ema}}` that has begun, so there is "
            "nothing to rebuild one from. Train with two, such as of the widths 0.05 and 0.1."
        )
    manifests = [last_manifest]
    for step in store.steps(lambda number: number < last_manifest.step):
        with _refusing_damage():
            manifest = store.manifest(step)
            emas.extend(_emas_in_step(store, step, manifest))
        manifests.append(manifest)
    _check_decays_unchanged(manifests)
    return emas


def _emas_in_step(store: Store, step: Folder, manifest: Manifest) -> Iterator[_StoredEma]:
    """Yields the step's power EMAs that have taken a snapshot."""
    records = RecordIndex(manifest.records).by_slot
    for name, average_config in manifest.config.get("averages", {}).items():
        exponent = _power_exponent(average_config)
        if exponent is None:
            continue
        counters = [records[Slot(AVERAGE, name, field)] for field in ("clock", "weight")]
        clocks, weights = store.read(step, [Request(record, record.type, None) for record in counters])
        # A batched run has these counters for each member. The first member's are taken.
        state = AverageState(clocks.flat[0], weights.flat[0], {})
        period = average_config.get("period", 1)
        num_snapshots = int(averages.snapshots(state, period, average_config.get("start_step", 0)))
        if num_snapshots == 0:
            continue

        copies = {}
        for slot, record in records.items():
            if slot.of_average and slot.owner == name and slot.leaf:
                copies[slot.leaf] = record
        missed_snapshots = int(state.clock) // period - num_snapshots
        yield _StoredEma(step, name, _Profile(num_snapshots, exponent), period, missed_snapshots, copies)


def _check_decays_unchanged(manifests: Sequence[Manifest]) -> None:
    """Checks that no power EMA got its decay at a resume, since its config would then not tell its profile."""
    ordered = sorted(manifests, key=lambda manifest: manifest.step)
    for before, after in itertools.pairwise(ordered):
        for name, new_config in after.config.get("averages", {}).items():
            old_config = before.config.get("averages", {}).get(name, new_config)
            new_exponent = _power_exponent(new_config)
            old_exponent = _power_exponent(old_config)
            if new_exponent is not None and new_exponent != old_exponent:
                raise CheckpointError(
                    f"ema_width: the average '{name}' got another `decay` after step {before.step}, so its "
                    f"later copies have no one width. Pass step={before.step}, or load a stored average by its name."
                )


def _power_exponent(average_config: Mapping[str, Any]) -> float | None:
    """Returns the exponent of a power EMA, or None for any other average."""
    decay = average_config["decay"]
    if not isinstance(decay, dict) or decay.get("name") != "power_ema":
        return None
    if decay.get("width") is None:
        return float(decay["exponent"])
    return float(power_ema_exponent(decay["width"]))


def _can_mix(ema: _StoredEma, base: _StoredEma) -> bool:
    """Returns whether the EMA has all leaves of the base, and took its snapshots at the same steps."""
    if ema.period != base.period or ema.missed_snapshots != base.missed_snapshots:
        return False
    shapes = {key: record.shape for key, record in ema.copies.items()}
    return all(shapes.get(key) == record.shape for key, record in base.copies.items())


def _fit_shares(profiles: Sequence[_Profile], target: _Profile) -> tuple[np.ndarray, float]:
    """Returns the shares of the mixture that is nearest the target, which add up to 1, and its relative error."""
    products = _inner_products([*profiles, target])
    gram = products[:-1, :-1]
    overlaps = products[:-1, -1]
    target_square = products[-1, -1]

    # The ridge keeps near-equal profiles from taking huge shares of opposite signs, which would amplify rounding.
    ridge = 1e-6 * target_square * np.eye(len(profiles))
    right_sides = np.column_stack([overlaps, np.ones(len(profiles))])
    unconstrained, correction = np.linalg.solve(gram + ridge, right_sides).T
    # By a Lagrange multiplier, moving along `correction` is the cheapest way to make the shares add up to 1.
    shares = unconstrained + correction * (1 - unconstrained.sum()) / correction.sum()

    squared_error = target_square - 2 * shares @ overlaps + shares @ gram @ shares
    return shares, float(np.sqrt(abs(squared_error) / target_square))


def _inner_products(profiles: Sequence[_Profile]) -> np.ndarray:
    """Returns the integral of the product of each two profiles, in closed form, with the last one's length as 1."""
    ends, exponents = np.array(profiles, float).T
    common_ends = np.minimum(ends[:, None], ends)
    # At [i, j]: how much of profile i's weight lies before profile j ends.
    masses = (common_ends / ends[:, None]) ** (exponents[:, None] + 1)
    products = masses * masses.T * np.outer(exponents + 1, exponents + 1) / (exponents[:, None] + exponents + 1)
    products *= profiles[-1].num_snapshots / common_ends
    return products
