"""Whether a finite batch that is far out of line should be left out.

Its size alone never decides: a sentinel value, a rare large claim and a new season look alike for
one step. Size only makes a batch a suspect. What training on it did to the model decides.
"""

import math
from dataclasses import dataclass

import numpy as np

from keras_vanish._evidence import Steps
from keras_vanish._evidence.steps import LOSS, SIZES, STATISTICS
from keras_vanish._rules.oddity import Oddity

# The limits of a step's sizes: those that every finite step meets, and those that none does.
FINITE = np.full(len(SIZES), np.finfo("float32").max, "float32")
HALTED = np.full(len(SIZES), -1.0, "float32")
UNKNOWN = np.full(len(SIZES), np.nan)
# A step is wild at this many times the usual size. Below it, one step does no lasting damage.
WILD = 30.0
# More than this share of the batches are a part of the data, and no outliers.
MOST_WILD = 0.25
# A size is usual once it is the median of this many steps in a row.
_SUSTAINED = 5
# After a suspect was cleared, the next must be this many times as large, for a while.
_LARGER = 10.0
# The targets of a batch are large if a constant's loss on it is this many times the usual.
LARGE_TARGETS = 4.0
# A model is wrecked if it lacks this share of the skill that it would have without the batch. Where
# the batch holds a sentinel, leaving it out loses nothing, so far less is enough.
_WRECKED, _WRECKED_BY_A_SENTINEL = 0.2, 0.03
# With less skill than this, the run without the batch is no alternative yet.
_WORTHWHILE = 0.2
# Progress is carried forward for at most this many times the steps in which it was seen.
_HORIZON = 4.0


def usual_sizes(steps: Steps) -> np.ndarray:
    """Return the largest sizes that lasted for some steps in a row."""
    if not len(sizes := _finite_sizes(steps)):
        return UNKNOWN
    windows = np.lib.stride_tricks.sliding_window_view(sizes, min(_SUSTAINED, len(sizes)), 0)
    return _known(np.sort(windows)[..., (windows.shape[-1] - 1) // 2].max(axis=0))


def common_sizes(steps: Steps) -> np.ndarray:
    """Return the sizes that all but the few wild steps stay within."""
    if not len(sizes := _finite_sizes(steps)):
        return UNKNOWN
    return _known(np.quantile(sizes, 1 - MOST_WILD, axis=0, method="lower"))


def _finite_sizes(steps: Steps) -> np.ndarray:
    return steps.sizes[np.isfinite(steps.sizes).all(axis=1)]


def _known(sizes: np.ndarray) -> np.ndarray:
    """A size of zero, as of the gradient while loss scaling overflows, sets no limit."""
    return np.where(sizes > 0, sizes, np.nan)


def limits_for(usual: np.ndarray) -> np.ndarray:
    return np.fmin(WILD * usual, FINITE).astype("float32")


def is_wild(steps: Steps, limits: np.ndarray) -> np.ndarray:
    return (steps.sizes > limits).any(axis=1) & np.isfinite(steps.sizes).all(axis=1)


def fails(steps: Steps, limits: np.ndarray) -> np.ndarray:
    """Say which steps the gate would skip under these limits."""
    return ~((steps.sizes <= limits) | (limits == np.inf)).all(axis=1)


def is_fatal(steps: Steps) -> np.ndarray:
    """Say which steps would have left NaN in the model. A loss alone does not."""
    return ~np.isfinite(np.delete(steps.sizes, LOSS, axis=1)).all(axis=1)


class SizeWatch:
    """Follows the sizes of a run's steps, and points out sudden wild ones.

    Attributes:
        usual: The largest sizes that have lasted so far. NaN where none is known.
    """

    def __init__(self) -> None:
        self.usual = UNKNOWN
        self._last: Steps | None = None
        self._cleared, self._cleared_until = np.zeros(len(SIZES)), 0

    def sudden(self, steps: Steps) -> Steps:
        """Take in new steps, and return those that are wild where the step before was not."""
        seen = steps[~steps.skipped]
        is_opening = not self._last or len(self._last) < _SUSTAINED
        if self._last:
            seen = self._last.followed_by(seen)
        self._last = seen[-_SUSTAINED:]
        if len(seen) < _SUSTAINED:
            return seen[:0]
        # Nothing comes before the first steps, so they are compared with each other.
        before = np.fmax(self.usual, usual_sizes(seen[:_SUSTAINED]))
        self.usual = np.fmax(before, usual_sizes(seen))
        wild = is_wild(seen, limits_for(before))
        is_new = is_opening | (seen.numbers >= steps.numbers[0])
        return seen[wild & is_new & ~np.insert(wild[:-1], 0, False)]

    def clear(self, suspect: Steps, step: int) -> None:
        """Trust batches of about this size, until the run is twice as long."""
        self._cleared, self._cleared_until = _LARGER * suspect.sizes[0], 2 * step

    def uncleared(self, steps: Steps) -> Steps:
        limits = np.fmax(self._cleared, limits_for(self.usual))
        return steps[(steps.numbers > self._cleared_until) | is_wild(steps, limits)]

    def rewind(self, usual: np.ndarray) -> None:
        self.usual, self._last = usual, None


def needed_skill(oddity: Oddity) -> float:
    return 1 - (_WRECKED_BY_A_SENTINEL if oddity == "sentinel" else _WRECKED)


@dataclass(frozen=True)
class Skills:
    """On the same ordinary batches.

    Attributes:
        earlier, now: Of the run as it is, at two times.
        without: Of a copy that went on from before the suspect, and left out wild batches.
        time_left: The steps still to come, over those between the two times.
        needed: The share of the copy's skill that the run must have.
    """

    earlier: float
    now: float
    without: float
    time_left: float
    needed: float

    @property
    def is_telling(self) -> bool:
        return self.without >= _WORTHWHILE and not math.isnan(self.now)

    @property
    def is_behind(self) -> bool:
        return self.now < self.needed * self.without

    @property
    def is_wrecked(self) -> bool:
        """Whether the run is far behind, and at its present pace will stay so."""
        progress = max(self.now, 0) - max(self.earlier, 0)
        ahead = self.now + max(progress, 0) * min(self.time_left, _HORIZON)
        return self.is_telling and ahead < self.needed * self.without


def holds_much_to_learn(oddity: Oddity, step: Steps, limits: np.ndarray) -> bool:
    """Say whether a wild batch must be trained on, whatever that costs on ordinary ones.

    A model that is learning large targets is often worse on all others, for most of the run. And
    a sparse feature that upsets only BatchNormalization's statistics is being learned.
    """
    only_statistics = np.flatnonzero(step.sizes[0] > limits).tolist() == [STATISTICS]
    return oddity == "large targets" or (oddity == "sparse feature" and only_statistics)
