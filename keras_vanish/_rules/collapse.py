"""Whether a setback in the loss is a collapse of the model."""

import math
from typing import Literal

import numpy as np

from keras_vanish import _progress
from keras_vanish._rules import curve
from keras_vanish._rules.curve import Setback
from keras_vanish.history import Event

# Many a run recovers by itself, so a setback is given this many steps to begin healing.
_PATIENCE = 96
# Without a constant prediction to compare with, only a rise by this many times the start counts.
_BLOWN_UP = 2.0
# Old weights suit the batches if, in every part of them, they leave under this share of the rise.
_LEFT_OVER = 0.5
_PARTS = 4
_FEWEST_IN_A_PART = 6

Culprit = Literal["weights", "data", "unknown"]


def is_ripe(setback: Setback) -> bool:
    """Say whether waiting longer would show nothing new."""
    has_lasted = setback.length >= _PATIENCE and not setback.is_healing
    return setback.is_fatal or setback.is_spike or has_lasted


def is_plain(setback: Setback, is_a_game: bool) -> bool:
    """Say whether a setback means something for a loss whose scale is not known.

    Args:
        is_a_game: Whether several optimizers work against each other, so that losses mean little.
    """
    has_blown_up = setback.above_start > _BLOWN_UP and not is_a_game
    return setback.is_stuck or setback.is_spike or has_blown_up


def blame(old: np.ndarray, new: np.ndarray, best: float, least_rise: float) -> Culprit:
    """Say what raised the loss, from that of two sets of weights on the batches since.

    Args:
        old, new: Each batch's loss under the last good weights and the present ones. It is
            infinite where the step failed.
        best: The lowest level of the run.
        least_rise: What the present weights must have lost to count as collapsed.
    """
    parts = np.array_split(np.arange(len(old)), max(min(_PARTS, len(old) // _FEWEST_IN_A_PART), 1))
    then, now = (np.array([curve.median(losses[part]) for part in parts]) for losses in (old, new))
    if np.isnan([then, now]).any():
        return "unknown"
    if then[-1] == math.inf or now[-1] == math.inf:
        return "data" if then[-1] == math.inf else "weights"
    # Training lowers the mean. Rare large targets may outweigh all that the other batches lost.
    is_known = np.isfinite(old + new)
    is_ahead = new[is_known].sum() < old[is_known].sum()
    # With ordered rows, old weights suit only the batches that are like their last ones.
    worst, level = then[then < math.inf].max(), curve.median(new)
    if level - curve.median(old) > least_rise and worst - best < _LEFT_OVER * (level - best):
        return "unknown" if is_ahead else "weights"
    return "data" if worst - best > least_rise / 2 else "unknown"


def lasting(events: list[Event], loss: float, constant: float) -> Event | None:
    """Return the first collapse from which a run that ends at `loss` has not recovered.

    Args:
        constant: The loss of the best constant prediction, or else that of the first step.
    """

    def lasts(event: Event) -> bool:
        if event.kind == "dead_units":
            return not _progress.learned(_progress.skill(loss, constant))
        share = curve.share_that_counts(event.learning_rate > curve.NEW_RATE * event.usual_rate)
        limit = event.usual_loss + share * curve.gain(constant, event.usual_loss)
        return not (event.loss <= limit or loss <= limit)

    return next((event for event in events if event.action is None and lasts(event)), None)
