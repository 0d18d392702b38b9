"""What sets a wild batch apart from ordinary ones, which says what leaving it out might lose."""

from typing import Literal, NamedTuple

import numpy as np

Oddity = Literal["large targets", "sparse feature", "sentinel", "tail"]

# A value is far at this many times the spread of the others. A natural tail seldom has such a gap.
_FAR = 30.0
# A fixed reward or a cap is far too. A sentinel is all nines, or this far: too far to be learned.
_VERY_FAR = 1000.0
# A column is sparse if this share of its ordinary rows hold one value.
_SPARSE_SHARE = 0.9
# In standard errors. A table has many columns, so it takes more than the usual two.
_BEYOND_CHANCE = 3.5


class Rows(NamedTuple):
    """Some batches, as two tables of numbers."""

    inputs: np.ndarray
    targets: np.ndarray


def has_sentinel_input(wild: Rows, ordinary: Rows) -> bool:
    return bool(_hold_a_sentinel(wild.inputs, ordinary.inputs).any())


def has_sentinel_target(wild: Rows, ordinary: Rows) -> bool:
    """A fixed large target, such as a penalty, is no sentinel if the inputs tell when it comes."""
    rows = _hold_a_sentinel(wild.targets, ordinary.targets)
    if not rows.any():
        return False
    if _hold_a_sentinel(wild.inputs, ordinary.inputs)[rows].all():
        return True
    inputs = np.unique(wild.inputs[rows], axis=0)
    shift = np.abs(inputs.mean(axis=0) - ordinary.inputs.mean(axis=0)) * np.sqrt(len(inputs))
    return bool((shift <= _BEYOND_CHANCE * ordinary.inputs.std(axis=0)).all())


def has_sparse_feature(wild: Rows, ordinary: Rows) -> bool:
    """Say whether all far inputs lie in columns where they are all that there is to learn from."""
    centre, reach = _centre_and_reach(ordinary.inputs)
    is_far = np.abs(wild.inputs - centre).max(axis=0) > _FAR * reach
    return bool(is_far.any() and not reach[is_far].any())


def _hold_a_sentinel(wild: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    """Say which wild rows hold one exact value that is far beyond all others of its column.

    Real amounts differ from each other. And a sentinel stands in for a measurement, so the rest of
    its column varies.
    """
    every, varies = np.vstack([wild, ordinary]), _centre_and_reach(ordinary)[1] > 0
    found = np.zeros(len(wild), bool)
    for values in (every[:, varies], -every[:, varies]):
        is_extreme = values == values.max(axis=0)
        others = np.ma.array(values, mask=is_extreme)
        extremes = values.max(axis=0)
        least = np.where([_is_all_nines(value) for value in extremes], _FAR, _VERY_FAR)
        is_far = extremes - others.max(axis=0) > least * others.ptp(axis=0)
        found |= (is_extreme & is_far.filled(False))[: len(wild)].any(axis=1)
    return found


def _is_all_nines(value: float) -> bool:
    return set(f"{value:.7g}") <= set("-.9")


def _centre_and_reach(ordinary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reach of a sparse column is zero."""
    centre = np.median(ordinary, axis=0)
    return centre, np.quantile(np.abs(ordinary - centre), _SPARSE_SHARE, axis=0)
