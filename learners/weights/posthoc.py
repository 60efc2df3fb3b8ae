"""A power EMA of any width, as a mixture of the stored ones (Karras et al. 2024, arXiv 2312.02696, section 3.2)."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import Manifest, Record, Request
from learners.checkpoint.migration.record_index import Stored
from learners.checkpoint.storage.store import Folder, Store
from learners.core.arrays.numerics import upcast_dtype
from learners.core.parts import averages
from learners.core.plan import PARAMS, LeafKey
from learners.core.state import AVERAGE, AverageState, Slot
from learners.errors import CheckpointError, Damaged
from learners.optimizers.schedules import power_ema_exponent

_TOLERANCE = 0.03
"""How far the mixture's weighting of the steps may lie from the wanted one, relative to its norm."""


class _Term(NamedTuple):
    """One power EMA in one stored step."""

    step: Folder
    name: str
    exponent: float
    snapshots: int
    timing: tuple[int, int]
    """Its period, and the snapshots that it had missed when it began."""
    copies: dict[LeafKey, Record]


class Mixture:
    """It has the leaves of `average`, which is the first power EMA in the last step."""

    def __init__(self, store: Store, step: Folder, width: float) -> None:
        try:
            exponent = power_ema_exponent(width)
        except ValueError as error:
            raise CheckpointError(f"ema_width: {error}.") from None
        self._store, last = store, store.manifest(step)
        terms, manifests = list(_terms(store, step, last)), [last]
        if not terms:
            raise CheckpointError(
                f"{store.path(step)} holds no average with `decay: {{name: power_ema}}` that has begun, so there is "
                "nothing to rebuild one from. Train with two, such as of the widths 0.05 and 0.1."
            )
        for number in store.steps(lambda number: number < last.step):
            with _as_older_step():
                manifests.append(store.manifest(number))
                terms += _terms(store, number, manifests[-1])
        _check_unchanged(manifests)
        self._first, self.average = terms[0], terms[0].name
        self._averages_all = last.config["averages"][self.average].get("collections", "average") == "average"
        terms = [term for term in terms if _is_like(term, self._first)]

        shares, misfit = _fit([(term.snapshots, term.exponent) for term in terms], (self._first.snapshots, exponent))
        if misfit > _TOLERANCE:
            steps = len({term.step for term in terms})
            raise CheckpointError(
                f"ema_width: too few steps are stored for a width of {width:g}. The {len(terms)} power EMAs in {steps} "
                f"steps would weigh the run {misfit:.0%} wrong, and {_TOLERANCE:.0%} is allowed. Ask for one nearer "
                "to the stored ones; or save more often, keep all steps, and track two widths."
            )
        self._by_step: dict[Folder, list[tuple[_Term, float]]] = defaultdict(list)
        for term, share in zip(terms[1:], shares[1:].tolist(), strict=True):
            self._by_step[term.step].append((term, share))

    def read(self, request: Request) -> Any:
        """One leaf of `average`, mixed. It holds that leaf's copies in one step at a time."""
        key, stored = request.record.key, request.record.type
        if not jnp.issubdtype(stored, jnp.inexact) or not (key[0] == PARAMS or self._averages_all):
            return self._store.read(self._first.step, [request])[0]  # such a leaf is copied, not averaged
        request = request._replace(dtype=upcast_dtype(stored))
        total = first = self._store.read(self._first.step, [request])[0]
        for step, terms in self._by_step.items():
            with _as_older_step():
                arrays = self._store.read(step, [request._replace(record=term.copies[key]) for term, _ in terms])
            total = total + sum(share * (array - first) for (_, share), array in zip(terms, arrays, strict=True))
        return total


@contextlib.contextmanager
def _as_older_step() -> Iterator[None]:
    """Or the last step would be taken for the damaged one, and an earlier average returned."""
    try:
        yield
    except Damaged as error:
        raise CheckpointError(f"{error} Move that step away, to do without it.") from None


def _terms(store: Store, step: Folder, manifest: Manifest) -> Iterator[_Term]:
    stored = Stored(manifest.records).by_slot
    for name, average in manifest.config.get("averages", {}).items():
        exponent, period = _exponent(average), average.get("period", 1)
        if exponent is None:
            continue
        counts = [stored[Slot(AVERAGE, name, field)] for field in ("clock", "weight")]
        clock, weight = (x.flat[0] for x in store.read(step, [Request(x, x.type, None) for x in counts]))
        taken = int(averages.snapshots(AverageState(clock, weight, {}), period, average.get("start_step", 0)))
        copies = {slot.leaf: x for slot, x in stored.items() if slot.of_average and slot.owner == name and slot.leaf}
        if taken:
            yield _Term(step, name, exponent, taken, (period, int(clock) // period - taken), copies)


def _check_unchanged(manifests: Sequence[Manifest]) -> None:
    """An average whose decay was changed at a resume weighs the run by no profile that its config tells."""
    ordered = sorted(manifests, key=lambda manifest: manifest.step)
    for before, after in itertools.pairwise(ordered):
        for name, new in after.config.get("averages", {}).items():
            old = before.config.get("averages", {}).get(name, new)
            if _exponent(new) not in (None, _exponent(old)):
                raise CheckpointError(
                    f"ema_width: the average '{name}' got another `decay` after step {before.step}, so its "
                    f"later copies have no one width. Pass step={before.step}, or load a stored average by its name."
                )


def _exponent(average: Mapping[str, Any]) -> float | None:
    """None if it is no power EMA."""
    decay = average["decay"]
    if not isinstance(decay, dict) or decay.get("name") != "power_ema":
        return None
    return float(decay["exponent"] if decay.get("width") is None else power_ema_exponent(decay["width"]))


def _is_like(term: _Term, first: _Term) -> bool:
    """Whether it averages the same leaves over the same snapshots."""
    shapes = {key: record.shape for key, record in term.copies.items()}
    return term.timing == first.timing and all(shapes.get(key) == x.shape for key, x in first.copies.items())


def _fit(given: Sequence[tuple[int, float]], wanted: tuple[int, float]) -> tuple[np.ndarray, float]:
    """The shares, which add up to 1, and the relative error. Each profile is an end T and an exponent e.

    It weighs the step t by (e + 1) t^e / T^(e + 1), so the product of two has a closed form.
    """
    ends, exponents = np.array([*given, wanted], float).T
    falls = (np.minimum(ends[:, None], ends) / ends[:, None]) ** (exponents[:, None] + 1)
    products = falls * falls.T * np.outer(exponents + 1, exponents + 1) / (exponents[:, None] + exponents + 1)
    products *= wanted[0] / np.minimum(ends[:, None], ends)
    gram, overlaps, square = products[:-1, :-1], products[:-1, -1], products[-1, -1]
    # The ridge keeps near-equal profiles from taking huge shares of opposite signs, which would amplify rounding.
    free, spread = np.linalg.solve(gram + 1e-6 * square * np.eye(len(given)), np.c_[overlaps, np.ones(len(given))]).T
    shares = free + spread * (1 - free.sum()) / spread.sum()
    return shares, float(np.sqrt(abs(square - 2 * shares @ overlaps + shares @ gram @ shares) / square))
