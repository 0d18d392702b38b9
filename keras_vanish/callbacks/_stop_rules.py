"""Why a run should stop, judged from its curves alone."""

import math
from dataclasses import dataclass

from keras_vanish import _metrics

# A loss has blown up when it has risen by this many times its first value.
_BLOWN_UP_NOW, _BLOWN_UP_AT_END = 100.0, 3.0
# Smaller relative changes are within the noise of an epoch's mean.
_REAL_CHANGE = 0.05


@dataclass(frozen=True)
class Point:
    """One epoch. `error` is the monitored value, negated if higher is better; NaN means unknown."""

    epoch: int
    error: float
    loss: float
    first_batch_loss: float
    last_batch_loss: float


def blown_up(points: list[Point], best: Point, factor: float = _BLOWN_UP_NOW) -> bool:
    first, last = points[0], points[-1]
    if _rose(first.loss, last.loss, first.loss, factor):
        return True
    # While the training loss still falls, a bad validation score is a spike or overfitting.
    still_training = len(points) > 1 and last.loss < min(first.loss, points[-2].loss)
    return not still_training and _rose(first.error, last.error, best.error, factor)


def _rose(first: float, last: float, best: float, factor: float) -> bool:
    return last - first > factor * max(abs(first), abs(best)) > 0


def why_stalled(points: list[Point], best: Point, monitor: str, sign: int, chance: float) -> str:
    """Name the reason for a run whose patience has run out."""
    last = points[-1]
    if sign > 0 and blown_up(points, best, _BLOWN_UP_AT_END):
        return "diverged"
    recent = [point.error for point in points[-3:] if point.epoch > best.epoch]
    got_worse = min(recent, default=best.error) > best.error + 0.01 * abs(best.error)
    fits_better = last.loss < best.loss - _REAL_CHANGE * abs(best.loss)
    at_chance = 0.95 * chance <= min(best.loss, last.loss) and last.loss <= 1.05 * chance
    if monitor.startswith("val_") and got_worse and fits_better and not at_chance:
        return "overfitting"
    return "plateau" if _learned(points, best, sign, chance) and not at_chance else "never_learned"


def _learned(points: list[Point], best: Point, sign: int, chance: float) -> bool:
    first, last = points[0], points[-1]
    # A score such as accuracy wanders by several points around chance.
    needed = _REAL_CHANGE * abs(first.error) if sign > 0 else 0.1 * max(abs(first.error), 1.0)
    return (
        first.error - best.error > needed
        or last.loss < first.loss - 4 * _REAL_CHANGE * abs(first.loss)
        # On a large data set, all the learning may fall within the first epoch.
        or _metrics.fell(first.first_batch_loss, last.last_batch_loss, chance)
    )


def is_broken(point: Point, logs: dict, skips_overflows: bool) -> bool:
    """Say whether the metric or the loss is NaN or infinite. Loss scaling survives the latter."""
    bad_loss = "loss" in logs and not math.isfinite(point.loss) and not skips_overflows
    return bad_loss or not math.isfinite(point.error)
