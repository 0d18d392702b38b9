"""Why a run should stop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from keras_vanish import _progress
from keras_vanish._progress import Standing

# Overfitting: validation is this much worse than its best, and the training loss this much better.
# Smaller changes are within the noise of an epoch's mean.
_WORSE, _BETTER = 0.01, 0.05


@dataclass(frozen=True)
class Point:
    """One epoch. `error` is the monitored value, negated if higher is better; NaN means unknown."""

    epoch: int
    error: float
    loss: float
    first_batch_loss: float


def diverged(points: list[Point], standing: Callable[[], Standing], is_over: bool) -> bool:
    """Judge a run whose values are finite, but for a loss that it lacks or that was skipped."""
    losses = [point.loss for point in points if math.isfinite(point.loss)]
    start = points[0].first_batch_loss
    return bool(losses) and _progress.diverged(start, losses, standing, is_over)


def why_stalled(points: list[Point], best: Point, monitor: str, sign: int, skill: float) -> str:
    """Name the reason for a run whose patience has run out. `skill` is NaN if not known."""
    first, last, has_learned = points[0], points[-1], _progress.learned(skill)
    if math.isnan(skill):
        # With no constant to compare with, the start of this fit is the only yardstick.
        # A score such as accuracy wanders around chance, so it is not measured against itself.
        scale = abs(first.error) if sign > 0 else max(abs(first.error), 1.0)
        by_metric = (first.error - best.error) / (scale or 1.0)
        has_learned = max(by_metric, _progress.skill(last.loss, first.loss)) > _BETTER
    if not has_learned:
        return "never_learned"
    recent = [point.error for point in points[-3:] if point.epoch > best.epoch]
    got_worse = min(recent, default=best.error) > best.error + _WORSE * abs(best.error)
    fits_better = last.loss < best.loss - _BETTER * abs(best.loss)
    overfits = monitor.startswith("val_") and got_worse and fits_better
    return "overfitting" if overfits else "plateau"
