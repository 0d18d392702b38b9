"""Follow the loss of a run, and tell when and where it fell back. For the monitor and the guard."""

import math
from dataclasses import dataclass

import numpy as np

from keras_vanish._evidence import Steps
from keras_vanish._rules import outliers
from keras_vanish.history import Event

# An onset is traced back through this many steps.
_KEPT = 512
# The level of the loss is a median over a quarter of the run so far, within these bounds.
SHORT, _LONG = 8, 48
# A collapse gives up this share of all that was gained, which a warm restart does not. At a rate
# never tried before, far less is enough.
_LOST, _LOST_AT_A_NEW_RATE = 0.5, 0.08
# A setback is mild if it gives up less than this share.
_MILD = 0.2
# A rate is new if it is this many times any that had gone well for so many steps.
NEW_RATE, _TRIED_FOR = 2.0, 128
# A run that gained less than this share of its first loss is judged as if it had gained that much.
LEAST_GAIN = 0.2
# Within this share of the gain, the loss is as good as at its best.
_NEAR_BEST = 0.01
# A setback within another is reported if it is this many times as large.
_WORSE = 4.0
# In standard deviations. A run is looked at many times, so it takes more than the usual two.
_BEYOND_CHANCE = 3.5
# A setback is healing if less than this share of it is left after a long window.
_HEALING = 0.7
# A rate has proved itself once the loss has fallen by this share of its start.
_REAL_GAIN = 0.1
# A layer is dead after this many steps without any gradient.
_DEAD_FOR = 16


@dataclass(frozen=True)
class Setback:
    """A stretch of training that looks like a collapse.

    Attributes:
        onset: Where it began.
        rates: The highest rate of each optimizer around and since the onset.
        good_rates: Rates at which the run has done well, or 0 if none is known.
        at_a_new_rate: Whether the learning rate had risen above any that went well.
        after_a_jump: Whether it had done so within a few steps, and not along a ramp.
        above_start: By how many times its first value the loss has risen since then.
        is_mild: Whether the run has kept most of its gain.
        is_stuck: Whether most of the last steps failed outright.
        is_healing: Whether the loss is on its way back.
        length: The steps since the onset.
    """

    onset: Event
    rates: np.ndarray
    good_rates: np.ndarray
    at_a_new_rate: bool
    after_a_jump: bool
    above_start: float
    is_mild: bool
    is_stuck: bool
    is_healing: bool
    length: int

    @property
    def is_spike(self) -> bool:
        """Whether a jump of the rate has left the loss worse than before any training."""
        return self.after_a_jump and self.above_start > 0

    @property
    def is_fatal(self) -> bool:
        """Whether training has come to a halt, so that waiting cannot help."""
        return self.is_stuck or self.onset.kind == "dead_units"


def share_that_counts(at_a_new_rate: bool) -> float:
    """Return the share of a run's gain that a collapse must lose."""
    return _LOST_AT_A_NEW_RATE if at_a_new_rate else _LOST


def gain(start: float, best: float) -> float:
    return max(start - best, LEAST_GAIN * abs(start))


class Curve:
    """The recent steps of a run, and the best that it has been.

    Attributes:
        start: The loss at the first step, or that of a constant prediction if that is higher.
        best: The lowest level so far.
    """

    def __init__(self, layers: list[str]) -> None:
        self.layers = layers
        self.start = self.best = math.nan
        self._recent: Steps | None = None
        self._is_alive = np.zeros(1, bool)
        self._count = self._last_good_step = 0
        self._tried_rates = self._rates_at_best = np.zeros(0)
        # The mean rate, with each stretch weighted by how far the loss fell in it.
        self._gainful_rates, self._gained = np.zeros(0), 0.0
        self._reported = 0.0

    def add(self, steps: Steps) -> None:
        self._recent = (self._recent.followed_by(steps) if self._recent else steps)[-_KEPT:]
        self._count += len(steps)
        self._is_alive = self._is_alive | (steps.norms > 0).any(axis=0)
        if math.isnan(self.start):
            losses, first = _losses(steps), np.nan_to_num(steps.rates[0])
            self.start = self.best = next(iter(losses[np.isfinite(losses)]), math.nan)
            self._tried_rates = self._rates_at_best = self._gainful_rates = first

    @property
    def _window(self) -> int:
        return min(max(self._count // 4, SHORT), _LONG)

    def note_best(self) -> bool:
        """Take note if the run is as good as it has ever been. Say whether that is sure to hold."""
        if not self._recent:
            return False
        window = self._recent[-self._window :]
        # The best level is the luckiest of many, so the present one gets some luck too.
        lucky, level = _quantiles(_losses(window), 0.35, 0.5)
        if not lucky <= self.best + _NEAR_BEST * gain(self.start, self.best):
            return False
        # Only the window's first rate has had time to show what it does.
        rates = self._rates_at_best = np.nan_to_num(window.rates[0])
        if (fall := self.best - level) > 0:
            self.best, self._gained = level, self._gained + fall
            share = fall / self._gained
            self._gainful_rates = self._gainful_rates + share * (rates - self._gainful_rates)
        self._tried_rates = np.fmax(self._tried_rates, _highest(self._recent.rates[:-_TRIED_FOR]))
        self._last_good_step = window.numbers[0]
        return not (window.rates[-1] > NEW_RATE * rates).any()

    def setback(self, window: int | None = None) -> Setback | None:
        """Return what looks like a collapse in the last `window` steps, or in the usual number."""
        if not (recent := self._recent):
            return None
        losses, whole = _losses(recent), gain(self.start, self.best)
        is_new = bool((recent.rates[-_TRIED_FOR:] > NEW_RATE * self._tried_rates).any())
        is_stuck = median(losses[-min(SHORT, window or SHORT) :]) == math.inf
        window = window or (min(2 * SHORT, self._window) if is_new else self._window)
        level = math.inf if is_stuck else median(losses[-window:])
        first_alive = recent.norms[:, self._is_alive.argmax()] if self._is_alive.any() else None
        if level == math.inf or level - self.best > share_that_counts(is_new) * whole:
            rise = min(level - self.best, whole) / 4
            # Before an overflow, only a loss that has doubled is more than noise.
            rise = max(rise, abs(self.best)) if level == math.inf else rise
            # The loss was high at the start too, and that is no part of a collapse.
            is_high = (losses > self.best + rise) & (recent.numbers >= self._last_good_step)
            at = _onset(is_high | (losses == math.inf) | recent.overflowed)
            kind = "collapse" if np.isfinite(recent.losses[-1]) else "non_finite"
            layer = _first_affected(self.layers, recent.norms[at], recent.norms[:at])
        elif first_alive is not None and _is_dead(first_alive):
            at, kind = _onset(first_alive == 0), "dead_units"
            # No gradient passes back through a dead layer, so all before it look dead too.
            layer = self.layers[np.flatnonzero(self._is_alive & (recent.norms[-1] == 0))[-1]]
        else:
            return None
        return self._setback(at, kind, layer, level, window, is_new)

    def last_steps(self) -> Setback | None:
        """At the end of a run, return its last steps as a setback if they may hide one.

        No loss shows what the last update did, but only a new rate or a wild batch does much.
        """
        if not (recent := self._recent):
            return None
        last = recent[-SHORT:]
        is_new = (last.rates > NEW_RATE * self._tried_rates).any(axis=1)
        is_odd = is_new | (last.sizes > outliers.WILD * outliers.usual_sizes(recent)).any(axis=1)
        if not is_odd.any():
            return None
        at, level = len(recent) - len(last) + int(is_odd.argmax()), last.losses[-1]
        return self._setback(at, "collapse", None, level, 1, bool(is_new.any()))

    def _setback(
        self, at: int, kind: str, layer: str | None, level: float, window: int, is_new: bool
    ) -> Setback:
        recent = self.between(0)
        step, epoch, batch = recent.places[at].tolist()
        lead = max(at - SHORT, 0)
        onset = Event(
            step,
            epoch,
            batch,
            kind,
            layer,
            float(_highest(recent.rates[lead : at + 1]).max(initial=0)),
            loss=median(np.fmin(recent.losses[max(at, len(recent) - window) :], np.inf)),
            usual_rate=float(self._rates_at_best.max(initial=0)),
            usual_loss=float(self.best),
        )
        earlier = median(_losses(recent[at:])[-2 * _LONG : -_LONG])
        return Setback(
            onset,
            _highest(recent.rates[lead:]),
            self._good_rates(),
            is_new,
            after_a_jump=is_new and self.rate_jumped(step),
            above_start=(level - self.start) / (abs(self.start) or 1.0),
            is_mild=level - self.best < _MILD * gain(self.start, self.best),
            is_stuck=level == math.inf,
            is_healing=level - self.best < _HEALING * (earlier - self.best),
            length=len(recent) - at,
        )

    def _good_rates(self) -> np.ndarray:
        if self._gained > _REAL_GAIN * abs(self.start):
            # In a ramp, the rate at the run's best is already too high.
            return np.minimum(self._rates_at_best, self._gainful_rates)
        return self._tried_rates * (self._count > 2 * _TRIED_FOR)

    def rate_jumped(self, step: int) -> bool:
        """Say whether a rate leapt from one step to the next, shortly before this one."""
        near = self.between(step - _LONG, step + 1).rates
        # A warm-up from zero doubles its rate in its first steps.
        return bool(
            (near[1:] > NEW_RATE * np.fmax(near[:-1], self._tried_rates))[near[:-1] > 0].any()
        )

    def between(self, first: float, last: float = math.inf) -> Steps:
        """Return the recent steps with these numbers."""
        recent = self._recent
        assert recent
        return recent[(recent.numbers >= first) & (recent.numbers <= last)]

    def follow(self, steps: Steps) -> list[Event]:
        """For a run that nobody mends: add steps, and return the onset of any new setback."""
        self.add(steps)
        setback = self.setback(1 if _losses(steps)[-1] == math.inf else None)
        if not setback:
            self._reported = 0.0 if self.note_best() else self._reported
            return []
        onset = setback.onset
        size = onset.loss - onset.usual_loss if onset.kind == "collapse" else math.inf
        if size <= _WORSE * self._reported or (size < math.inf and self._is_noise(setback)):
            return []
        self._reported = size
        return [onset]

    def _is_noise(self, setback: Setback) -> bool:
        """Small batches with rare classes swing widely. A guard asks the weights instead."""
        assert self._recent
        losses = _losses(self._recent)
        before, now = losses[: -setback.length][-_LONG:], losses[-self._window :]
        if len(before) < SHORT:
            return now.min() < _WORSE * self.start
        # The rank-sum test of Mann and Whitney.
        deviation = math.sqrt((len(before) + len(now) + 1) / (12 * len(before) * len(now)))
        return np.mean(now[:, None] > before) - 0.5 < _BEYOND_CHANCE * deviation

    def layer_of(self, step: Steps) -> str | None:
        """Name the layer that one of the recent steps affected first."""
        usual = self._recent.norms[~self._recent.skipped] if self._recent else step.norms[:0]
        return _first_affected(self.layers, step.norms[0], usual)

    def rewind(self) -> None:
        """Forget the recent steps, which were undone."""
        self._recent = None

    def widen_scale(self) -> None:
        """Where a few large targets make up most of the loss, ordinary batches count for less."""
        steps = self.between(0)
        self.start = float(np.fmax(self.start, steps.losses[~steps.skipped].mean()))

    def accept(self) -> None:
        """Take the present state as the usual one: the task has changed, and not the model."""
        if self._recent:
            if math.isfinite(level := median(_losses(self._recent)[-self._window :])):
                self.start, self.best = max(self.start, level), level
            self._is_alive = self._recent.norms[-1] > 0


def _onset(is_bad: np.ndarray) -> int:
    """Return the position that leaves the most good steps before it, and bad ones from it on."""
    balance = np.cumsum([0, *np.where(is_bad, 1, -1)[:-1]])
    return len(balance) - 1 - int(balance[::-1].argmin())


def _first_affected(layers: list[str], norms: np.ndarray, before: np.ndarray) -> str | None:
    """Name the first layer whose gradient is not finite, or else the one where it grew most."""
    if np.isnan(norms).all():
        return None
    before = before[-_LONG:]
    usual = before.sum(axis=0, where=np.isfinite(before)) if len(before) else 1.0
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(norms / usual, posinf=0)
    return layers[np.isinf(norms).argmax() if np.isinf(norms).any() else growth.argmax()]


def _is_dead(norms: np.ndarray) -> bool:
    return len(norms) >= _DEAD_FOR and not norms[-_DEAD_FOR:].any()


def _losses(steps: Steps) -> np.ndarray:
    """Infinite for a step that failed. An overflow at a finite loss is loss scaling at work."""
    has_failed = steps.skipped | (steps.overflowed & ~np.isfinite(steps.losses))
    return np.where(has_failed, np.inf, steps.losses)


def _highest(rates: np.ndarray) -> np.ndarray:
    return np.fmax.reduce(rates, initial=0)


def median(values: np.ndarray) -> float:
    return _quantiles(values, 0.5)[0]


def _quantiles(values: np.ndarray, *shares: float) -> list[float]:
    """NumPy's own would turn infinite values into NaN."""
    known = np.sort(values[~np.isnan(values)])
    return [float(known[int(s * (len(known) - 1))]) if len(known) else math.nan for s in shares]
