"""How far the guard lowers the learning rate after a collapse, and when it lets it rise again."""

import numpy as np

from keras_vanish._rules.curve import Setback

# After a collapse the rate is at most this share of the one that failed.
_CUT = 1 / 4
# It may come back up to this share. Rates just below one that fails still end with a worse model.
_SAFE = 1 / 8
# While a spike lasts, a cap rises only to this share of the optimizer's usual rate. That frees a
# run which was caught in its warm-up.
_MODEST = 0.1
# The cap doubles after this many steps at the run's best.
_CALM_STEPS = 200


class Pace:
    """A cap on each optimizer's rate. Unlike a factor, it is harmless once a spike has passed.

    Attributes:
        caps: Infinite until the first collapse.
        ceilings: How far each cap may grow.
        failures: The collapses in a row.
    """

    def __init__(self, optimizers: int) -> None:
        self.caps = np.full(optimizers, np.inf, "float32")
        self.ceilings = self.caps.copy()
        self.failures = self._changed_at = 0

    @classmethod
    def restored(cls, caps: np.ndarray, ceilings: np.ndarray, step: int) -> "Pace":
        pace = cls(len(caps))
        pace.caps, pace.ceilings, pace._changed_at = caps, ceilings, step
        return pace

    def lower(self, setback: Setback, usual: list[float], step: int) -> None:
        """`usual` holds the rates at which such optimizers train most networks."""
        failed = setback.rates
        # One collapse at the usual rate may be bad luck, so that rate gets a second chance.
        if setback.at_a_new_rate or self.failures:
            self.ceilings = np.minimum(self.ceilings, _SAFE * failed)
        # With no rate known to be good, one far above the usual goes half the way there.
        guess = np.where(failed > usual, np.sqrt(failed * usual), np.inf)
        known = np.where(setback.good_rates > 0, setback.good_rates, guess)
        if setback.after_a_jump and setback.is_mild:
            # The new rate is only a little too high, and the one before may have been a warm-up's.
            known = np.maximum(known, _SAFE * failed)
        self.caps = np.where(failed > 0, np.minimum(_CUT * failed, known), np.inf).astype("float32")
        self.failures, self._changed_at = self.failures + 1, step

    def relax(self, wanted: np.ndarray, usual: list[float], step: int) -> bool:
        """In a run at its best, raise the caps that hold a rate back. Say whether any rose.

        Args:
            wanted: The rates that the optimizers would use without a cap.
        """
        if step - self._changed_at < _CALM_STEPS:
            return False
        modest = np.minimum(self.ceilings, _MODEST * np.array(usual))
        highest = np.where(wanted <= self.ceilings, np.inf, modest)
        may_rise = (wanted > self.caps) & (2 * self.caps <= highest)
        if may_rise.any():
            doubled = np.where(2 * self.caps >= wanted, self.ceilings, 2 * self.caps)
            self.caps = np.where(may_rise, doubled, self.caps).astype("float32")
            self._changed_at = step
        return bool(may_rise.any())
