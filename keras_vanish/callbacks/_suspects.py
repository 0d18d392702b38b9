"""Follow a wild batch until it is clear whether it has wrecked the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_vanish._evidence import Steps
from keras_vanish._fit.running import RunningFit
from keras_vanish._rules import oddity, outliers
from keras_vanish._rules.curve import Curve
from keras_vanish.callbacks._good_states import GoodStates, State
from keras_vanish.callbacks._inquiry import Inquiry, Wreck, standing

# A suspect is first looked at after this many steps, and again each time that its age doubles.
_FIRST_LOOK = 96
_MOST_LOOKS = 4


@dataclass
class Suspect:
    """A wild step whose consequences are not known yet.

    Attributes:
        due: The step at which to look next.
        limits: The sizes that would keep such batches out.
        batch: Its own, once it has been looked at. None if that was not kept.
        ordinary: The batches on which the model is judged.
        looks: The step and the model's skill at each look.
    """

    step: Steps
    due: float
    limits: np.ndarray = field(default_factory=outliers.FINITE.copy)
    batch: Any = None
    ordinary: list = field(default_factory=list)
    kind: oddity.Oddity = "tail"
    looks: list[tuple[int, float]] = field(default_factory=list)

    @property
    def number(self) -> int:
        return int(self.step.numbers[0])


class Suspects:
    """Follows one suspect at a time.

    Args:
        inquiry: Returns the experiments on what followed a step, or None if none can be made.
    """

    def __init__(
        self,
        fit: RunningFit,
        curve: Curve,
        states: GoodStates,
        inquiry: Callable[[int], Inquiry | None],
        step: int,
    ) -> None:
        self.sizes = outliers.SizeWatch()
        self._fit, self._curve, self._states, self._inquiry = fit, curve, states, inquiry
        self._first_step = self._step = step
        self._suspect: Suspect | None = None
        self._last_wild: Steps | None = None

    def add(self, steps: Steps) -> None:
        self._step = int(steps.numbers[-1]) + 1
        if (wild := self.sizes.sudden(steps)) and self._fit.recent:
            self._last_wild = wild[-1:]
            suspects = self.sizes.uncleared(wild)
            self._fit.recent.pin(int((suspects or wild).numbers[0]))
            if suspects and not self._suspect:
                self._open(suspects[:1])

    def _open(self, step: Steps) -> None:
        if not self._curve.rate_jumped(step.numbers[0]):
            self._suspect = Suspect(step, step.numbers[0] + _FIRST_LOOK)
            self._states.held = self._states.before(step.numbers[0]).step

    def steps_since_wild(self) -> float:
        return self._step - self._last_wild.numbers[0] if self._last_wild else math.inf

    def rewind(self, good: State) -> None:
        self.sizes.rewind(good.usual)
        self._suspect = self._last_wild = None

    def review(self) -> Wreck | None:
        is_due = self._suspect and self._step >= self._suspect.due
        return self._look_at(self._suspect, is_over=False) if self._suspect and is_due else None

    def last_look(self) -> Wreck | None:
        # Batches that the model got over before may still leave no time for that at the end.
        if self._last_wild and not self._suspect and self.steps_since_wild() < 2 * _FIRST_LOOK:
            self._open(self._last_wild)
        return self._look_at(self._suspect, is_over=True) if self._suspect else None

    def _close(self, suspect: Suspect) -> None:
        self.sizes.clear(suspect.step, self._step)
        self._suspect = self._states.held = None

    def _look_at(self, suspect: Suspect, is_over: bool) -> Wreck | None:
        if not (inquiry := self._inquiry(suspect.number)):
            return None
        suspect.due = 2 * self._step - suspect.number
        if not (suspect.looks or self._examine(suspect, inquiry)):
            return None
        if suspect.looks and suspect.kind == "sentinel":
            # More wild batches may have come since.
            suspect.kind = inquiry.oddity_of(suspect.batch)
        if outliers.holds_much_to_learn(suspect.kind, suspect.step, suspect.limits):
            if suspect.kind == "large targets":
                self._curve.widen_scale()
            self._close(suspect)
            return None
        skill = standing(self._fit, suspect.ordinary).skill
        needed = outliers.needed_skill(suspect.kind)
        is_spent = len(suspect.looks) == _MOST_LOOKS and not is_over
        if math.isnan(skill) or skill >= needed or is_spent:
            self._close(suspect)
            return None
        suspect.looks.append((self._step, skill))
        if len(suspect.looks) < 2 and not is_over:
            return None
        then, earlier = suspect.looks[-2:][0]
        left = 0 if is_over else self._steps_left / (self._step - then)
        attempt = inquiry.attempt(self._step - inquiry.good.step, suspect.limits, suspect.ordinary)
        without = attempt.skill if attempt else math.nan
        skills = outliers.Skills(earlier, skill, without, left, needed)
        if attempt and skills.is_wrecked:
            return Wreck(suspect.step, inquiry.good, suspect.limits, attempt)
        if skills.is_telling and not skills.is_behind:
            self._close(suspect)
        return None

    def _examine(self, suspect: Suspect, inquiry: Inquiry) -> bool:
        """Find out what kind of batch a suspect had, and say whether it remains one."""
        suspect.limits, suspect.ordinary = inquiry.limits, inquiry.ordinary_batches()
        if not outliers.is_wild(suspect.step, suspect.limits).any():
            # The batches after it are like it.
            self._suspect = self._states.held = None
            return False
        suspect.batch = inquiry.batch_at(suspect.number)
        suspect.kind = inquiry.oddity_of(suspect.batch)
        return True

    @property
    def _steps_left(self) -> float:
        """Infinite if the length of an epoch is not known."""
        whole = len(self._fit.epochs) * (self._fit.steps or math.inf)
        return self._first_step + whole - self._step
