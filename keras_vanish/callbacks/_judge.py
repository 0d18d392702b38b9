"""When the guard looks into a run, and what it concludes. It changes nothing itself."""

import math
from typing import NamedTuple

import numpy as np

from keras_vanish import _progress
from keras_vanish._evidence import Steps
from keras_vanish._evidence.steps import LOSS
from keras_vanish._fit.running import RunningFit
from keras_vanish._rules import collapse, curve, outliers
from keras_vanish._rules.curve import SHORT, Curve, Setback
from keras_vanish.callbacks._good_states import GoodStates, State
from keras_vanish.callbacks._inquiry import Inquiry, Wreck, standing
from keras_vanish.callbacks._suspects import Suspects

# If more of the losses are NaN beside a sound gradient, as an empty mean is, such steps are kept.
_BLANK_SHARE = 0.05
# Pruning raises the loss on purpose, and its last round may show this many steps later.
_PRUNING_SHOWS_FOR = 256
# When no time is left to wait and see, this many steps must show a collapse.
_FEW_STEPS = 3
# A setback that could not be explained is left alone for this many steps, or its own length.
_REST = 128


class Collapse(NamedTuple):
    """The weights went bad, and no batch is to blame."""

    setback: Setback
    good: State


class Judge:
    """Follows one compiled model through one fit.

    Attributes:
        curve: The recent steps. Its layers are known once the first has been added.
    """

    def __init__(self, fit: RunningFit, step: int) -> None:
        assert fit.recorder
        self._fit, self._recorder = fit, fit.recorder
        self.curve, self._states = Curve([]), GoodStates()
        self._suspects = Suspects(fit, self.curve, self._states, self._inquiry, step)
        self._step = step
        self._pruned_at = self._rest_until = -math.inf
        self._has_moved = False
        self._constant: float | None = None
        self._has_rolled_back = False
        self._recorder.changing.begin()
        self._states.add(self._recorder.changing.variables(), step, outliers.UNKNOWN)

    def add(self, steps: Steps) -> None:
        self.curve.layers = self.curve.layers or self._recorder.ring.table.names
        self.curve.add(steps)
        self._states.complete(self._recorder.changing.take_first_values())
        self._step = self._recorder.step
        self._has_moved |= not steps.skipped.all()
        self._pruned_at = self._pruned_at if self._fit.is_settled else self._step
        self._suspects.add(steps)

    def widened(self, limits: np.ndarray) -> np.ndarray:
        """Return limits that let a run go on if its data has changed, or its loss is only shown."""
        steps = self.curve.between(0)
        is_harmless = steps.skipped & ~outliers.is_fatal(steps) & ~steps.overflowed
        blanks = (is_harmless & ~np.isfinite(steps.losses)).sum()
        if blanks > max(_BLANK_SHARE * len(steps), _FEW_STEPS):
            return np.where(np.arange(len(limits)) == LOSS, np.inf, limits).astype("float32")
        if is_harmless[-2 * SHORT :].mean() > 0.5:
            return np.maximum(limits, outliers.FINITE)
        return limits

    def keep_if_best(self) -> bool:
        """Keep the present state if the run is at its best, and say whether it is."""
        if not self.curve.note_best():
            return False
        if self._states.is_due(self._step) and self._suspects.steps_since_wild() > SHORT:
            self._fit.synced_model()
            usual = self._suspects.sizes.usual
            self._states.add(self._recorder.changing.variables(), self._step, usual)
        return True

    def rewind(self, good: State, has_trained_on: bool) -> None:
        self._states.drop_after(good.step)
        self._suspects.rewind(good)
        self.curve.rewind()
        self._has_moved, self._has_rolled_back, self._rest_until = has_trained_on, True, -math.inf

    def review(self, limits: np.ndarray) -> Collapse | Wreck | None:
        """Look into whatever has had enough time to show its consequences."""
        if not (setback := self.curve.setback()):
            self._rest_until = -math.inf
        elif collapse.is_ripe(setback) and self._step >= self._rest_until:
            if found := self._look_into(setback, limits):
                return found
            self._rest_until = self._step + max(_REST, setback.length)
        return self._suspects.review()

    def quick_look(self, limits: np.ndarray) -> Collapse | Wreck | None:
        """A stopper or a checkpoint must not meet a spike that is only a few steps old."""
        setback = self.curve.setback(_FEW_STEPS)
        return self._look_into(setback, limits) if setback and setback.is_spike else None

    def last_look(self, limits: np.ndarray) -> Collapse | Wreck | None:
        """Judge the weights with which the fit would end."""
        setback = self.curve.setback() or self.curve.setback(_FEW_STEPS) or self.curve.last_steps()
        if setback and (found := self._look_into(setback, limits, is_over=True)):
            return found
        return self._suspects.last_look()

    def _inquiry(self, step: int) -> Inquiry | None:
        recent = self._fit.recent
        # If no step was made since the last rollback, the weights are the good ones.
        if not (self._has_moved and recent and recent.after(-1)):
            return None
        return Inquiry(self._fit, recent, self._states.before(step), step)

    def _look_into(
        self, setback: Setback, limits: np.ndarray, is_over: bool = False
    ) -> Collapse | Wreck | None:
        if self._step - self._pruned_at < _PRUNING_SHOWS_FOR and not (
            setback.is_stuck or setback.is_spike
        ):
            self.curve.accept()
            return None
        if not self._is_grave(setback) or not (inquiry := self._inquiry(setback.onset.step)):
            return None
        culprit = self._culprit(setback, inquiry, limits)
        if culprit == "data":
            self.curve.accept()
        if culprit != "weights":
            return None
        before = self.curve.between(inquiry.good.step, setback.onset.step + SHORT)
        wild = before[outliers.is_wild(before, inquiry.limits) & ~before.skipped][:1]
        step = int(wild.numbers[0]) if wild else -1
        if wild and not self.curve.rate_jumped(step) and inquiry.is_wild_in_itself(step):
            if (
                not setback.is_fatal
                and inquiry.oddity_of(inquiry.batch_at(step)) == "large targets"
            ):
                self.curve.widen_scale()
                if not is_over or self._culprit(setback, inquiry, limits) != "weights":
                    return None
                return Collapse(setback, inquiry.good)
            attempt = inquiry.attempt(self._step - inquiry.good.step, inquiry.limits, [])
            then = curve.median(inquiry.old.losses)
            if attempt and attempt.level < then + self._least_rise(setback):
                return Wreck(wild, inquiry.good, inquiry.limits, attempt)
        return Collapse(setback, inquiry.good)

    def _is_grave(self, setback: Setback) -> bool:
        """Set the loss's scale by a constant prediction, and say whether the setback counts."""
        if setback.onset.kind == "dead_units":
            skill = standing(self._fit).skill
            return not (math.isnan(skill) or _progress.learned(skill))
        if self._constant is None:
            self._constant = standing(self._fit).constant
            self.curve.start = float(np.fmax(self.curve.start, self._constant))
        is_a_game = len(self._recorder.optimizers) > 1
        return collapse.is_plain(setback, is_a_game) or not (
            is_a_game or math.isnan(self._constant)
        )

    def _least_rise(self, setback: Setback) -> float:
        share = curve.share_that_counts(setback.at_a_new_rate or self._has_rolled_back)
        return share * curve.gain(self.curve.start, self.curve.best)

    def _culprit(self, setback: Setback, inquiry: Inquiry, limits: np.ndarray) -> collapse.Culprit:
        if setback.onset.kind == "dead_units":
            layer = self.curve.layers.index(str(setback.onset.layer))
            return "weights" if (inquiry.old.norms[:, layer] > 0).any() else "data"
        old, new = (
            np.where(outliers.fails(steps, limits), np.inf, steps.losses)
            for steps in (inquiry.old, inquiry.new)
        )
        return collapse.blame(old, new, self.curve.best, self._least_rise(setback))
