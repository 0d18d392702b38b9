"""One epoch's gradient norms so far."""

import math

import numpy as np

from keras_vanish._evidence import Steps
from keras_vanish.history import by_name


class EpochTotals:
    """Running means. A step that the guard skipped is counted, and otherwise left out."""

    def __init__(self, width: int = 0) -> None:
        self.steps = self.non_finite_steps = 0
        self.has_gradients = False
        self.first_loss = math.nan
        self.first_step = np.full(width, np.nan)
        self.step_norms = [np.zeros((0, width))]
        self._sums, self._seen = np.zeros(width), np.zeros(width)

    def add(self, steps: Steps, keep_steps: bool) -> None:
        was_made, overflowed = ~steps.skipped, steps.overflowed
        finite = steps.norms[was_made & ~overflowed]
        is_known = ~np.isnan(finite)
        if math.isnan(self.first_loss) and not self._seen.any() and was_made.any():
            self.first_loss = float(steps.losses[was_made.argmax()])
        self.steps += len(steps)
        self.non_finite_steps += int((was_made & overflowed).sum())
        self.has_gradients = self.has_gradients or not np.isnan(steps.norms).all()
        if len(finite):
            first = finite[is_known.argmax(axis=0), np.arange(finite.shape[1])]
            self.first_step = np.where(self._seen == 0, first, self.first_step)
        self._sums += finite.sum(axis=0, where=is_known)
        self._seen += is_known.sum(axis=0)
        if keep_steps:
            self.step_norms.append(steps.norms)

    def rename(self, names: list[str], wanted: list[str]) -> None:
        """Go on with other columns."""
        self.first_step = by_name(self.first_step, names, wanted)
        self.step_norms = [by_name(norms, names, wanted) for norms in self.step_norms]
        self._sums, self._seen = (by_name(a, names, wanted, 0) for a in (self._sums, self._seen))

    def means(self) -> np.ndarray:
        return self._sums / np.where(self._seen, self._seen, np.nan)
