"""A callback that keeps a run alive through bad batches and collapses."""

import math
from collections import deque
from dataclasses import replace
from typing import Any

import numpy as np

from keras_vanish import _backend, _checks
from keras_vanish._evidence import Steps
from keras_vanish._fit.batches import RecentCalls
from keras_vanish._fit.callback import StepReader
from keras_vanish._rules import outliers
from keras_vanish._rules.curve import SHORT, Setback
from keras_vanish._rules.pace import Pace
from keras_vanish.callbacks._good_states import State
from keras_vanish.callbacks._guard_log import GuardLog
from keras_vanish.callbacks._inquiry import Attempt, Wreck
from keras_vanish.callbacks._judge import Collapse, Judge
from keras_vanish.history import Event

# The share of bad batches is taken over at most the last of these steps, and at least the first.
_FEWEST_STEPS, _MOST_STEPS = 200, 1000
# By default, as many batches may be bad as this share of bad rows would spoil, within these bounds.
_BAD_ROWS, _BAD_BATCHES = 0.005, (0.1, 0.75)
# Rollbacks count as repeated unless this many steps lie between them.
_FORGIVEN_AFTER = 1000
# What a pickle holds. The rest belongs to one fit.
_PICKLED = ("max_bad_share", "max_rollbacks", "verbose", "events", "stopped", "_pace", "_next_step")


class TrainingGuard(StepReader):
    """Skips bad batches, and takes a run that collapses back to its last good state.

    A step whose loss or gradient is not finite leaves no trace in weights, optimizer or metrics.
    Finite batches are trained on, however large. Only if one is seen to wreck the model is the run
    taken back, and such batches left out. After any other collapse, training goes on with a cap on
    the learning rate. On a healthy run it changes nothing.

    >>> import keras
    >>> x = np.random.default_rng(0).normal(size=(640, 4))
    >>> y = x.sum(axis=1)
    >>> x[100] = np.nan
    >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="out")])
    >>> model.compile("sgd", "mse")
    >>> guard = TrainingGuard()
    >>> _ = model.fit(x, y, shuffle=False, verbose=0, callbacks=[guard])
    TrainingGuard: At epoch 1, batch 4, a value was not finite, first in out. The batch was skipped.

    Args:
        max_bad_share: Stop if more than this share of the recent gradients is not finite. The
            default is a tenth, or more for large batches, which a few bad rows are enough to spoil.
        max_rollbacks: Stop if the run collapses again after this many rollbacks in a row.
        verbose: 1 prints each action; 0 is silent.

    Attributes:
        events: An `Event` for each action. Each `fit` starts a new list, unless it continues from
            a later epoch through `initial_epoch` or `BackupAndRestore`.
        stopped: Why the guard stopped the fit, or None.
    """

    needs_batches = guards = True

    def __init__(
        self, *, max_bad_share: float | None = None, max_rollbacks: int = 5, verbose: int = 1
    ) -> None:
        super().__init__()
        if max_bad_share is not None:
            max_bad_share = _checks.number("max_bad_share", max_bad_share, 0.1, below=1)
        self.max_bad_share = max_bad_share
        self.max_rollbacks = _checks.integer("max_rollbacks", max_rollbacks, 5, low=0)
        self.verbose = _checks.choice("verbose", verbose, (1, 0))
        self.events: list[Event] = []
        self.stopped: str | None = None
        self._log, self._pace = GuardLog(self.events, verbose), Pace(0)
        self._limits = outliers.FINITE.copy()
        self._made_judge: Judge | None = None
        self._bad_steps: deque[int] = deque()
        self._first_step = self._next_step = self._resumed_at = self._good_in_epoch = 0

    @property
    def _judge(self) -> Judge:
        assert self._made_judge
        return self._made_judge

    def start(self, epoch: int) -> None:
        super().start(epoch)
        if saved := self._backup.load("state") if epoch else {}:
            self.events, self._next_step = Event.from_json(saved["events"]), saved["step"]
            self._pace = Pace.restored(saved["caps"], saved["ceilings"], saved["step"])
            self._limits = saved.get("limits", outliers.FINITE.copy())
        elif not epoch:
            self._pace, self._limits, self._next_step = Pace(0), outliers.FINITE.copy(), 0
        self.events = self._fit.events = [event for event in self.events if event.epoch < epoch]
        self.stopped, self._log = None, GuardLog(self.events, self.verbose)
        self._next_step, self._good_in_epoch = self._recorder.count_from(self._next_step), 0
        self._begin_watching()

    def on_compile(self) -> None:
        super().on_compile()
        # The old states, rates and sizes may be those of another optimizer and loss.
        self._pace, self._limits = Pace(0), outliers.FINITE.copy()
        self._begin_watching()

    def _begin_watching(self) -> None:
        model = self.model
        self._first_step = self._resumed_at = self._next_step
        self._bad_steps, self._fit.recent = deque(), RecentCalls(model)
        self._made_judge = Judge(self._fit, self._next_step)
        if model.built:
            with _backend.scope_of(model):
                self._set_gate()

    def _set_gate(self) -> None:
        if len(self._pace.caps) != len(self._recorder.ring.members):
            self._pace = Pace(len(self._recorder.ring.members))
        self._recorder.set_gate(outliers.HALTED if self.stopped else self._limits, self._pace.caps)

    def read(self, steps: Steps) -> None:
        if self.stopped:
            return
        if self._next_step == self._first_step:
            self._set_gate()
        self._next_step = self._recorder.step
        steps, wanted_rates = self._capped(steps), steps.rates[-1]
        self._judge.add(steps)
        self._note_skips(steps)
        if self._mend(self._judge.review(self._limits)) or self._stopped_for_bad_data():
            return
        is_best = self._judge.keep_if_best()
        usual_rates = self._recorder.ring.usual_rates
        if is_best and self._pace.relax(wanted_rates, usual_rates, self._next_step):
            self._set_gate()
            rate = float(np.fmax.reduce(np.minimum(wanted_rates, self._pace.caps)))
            event = replace(self._event(steps[-1:], "recovered"), layer=None, learning_rate=rate)
            self._log.add(event, "raised_rate", f"The rate may rise to {rate:.3g}.")

    def _capped(self, steps: Steps) -> Steps:
        """Give steps the rates that they really had, and no loss where that means nothing."""
        is_blank = ~np.isfinite(steps.losses) & ~steps.skipped
        losses = np.where(is_blank, np.nan, steps.losses)
        return replace(steps, rates=np.minimum(steps.rates, self._pace.caps), losses=losses)

    def _note_skips(self, steps: Steps) -> None:
        self._good_in_epoch += int((~steps.skipped).sum())
        self._bad_steps.extend(steps.numbers[outliers.is_fatal(steps)].tolist())
        for row in np.flatnonzero(steps.skipped):
            kind = "outlier" if np.isfinite(steps.sizes[row]).all() else "non_finite"
            self._log.skipped(self._event(steps[row : row + 1], kind))
        limits = self._judge.widened(self._limits)
        if (limits != self._limits).any():
            self._limits = limits
            self._set_gate()

    def _event(self, step: Steps, kind: str) -> Event:
        rate, loss = float(np.fmax.reduce(step.rates[0])), float(step.losses[0])
        number, epoch, batch = step.places[0].tolist()
        return Event(number, epoch, batch, kind, self._judge.curve.layer_of(step), rate, loss=loss)

    def _mend(self, finding: Collapse | Wreck | None) -> bool:
        if isinstance(finding, Wreck):
            self._leave_out(finding)
        elif finding:
            self._roll_back(finding.setback, finding.good)
        return finding is not None

    def _leave_out(self, wreck: Wreck) -> None:
        event = self._event(wreck.step, "outlier")
        self._limits = np.where(self._limits == np.inf, np.inf, wreck.limits).astype("float32")
        self._go_back(wreck.good, event.step, wreck.attempt)
        self._fit.batches.discard({event.step})
        words = (
            "It wrecked the model, so training was redone without it. Such batches are now skipped."
        )
        self._log.add(event, "rolled_back", words)

    def _roll_back(self, setback: Setback, good: State) -> None:
        onset, lost = setback.onset, self._next_step - good.step
        if onset.step - self._resumed_at > _FORGIVEN_AFTER:
            self._pace.failures = 0
        if self._pace.failures >= self.max_rollbacks:
            self._go_back(good, onset.step)
            self._stop(
                onset,
                f"That was collapse number {self._pace.failures + 1}, so training stopped with the "
                f"weights of step {good.step:,}. kv.diagnose(model, x, y) may show the cause.",
            )
            return
        self._pace.lower(setback, self._recorder.ring.usual_rates, self._next_step)
        self._go_back(good, onset.step)
        cap = self._pace.caps[np.isfinite(self._pace.caps)].max(initial=0)
        words = f"Training went back {lost:,} steps, and goes on at a rate of at most {cap:.3g}."
        self._log.add(onset, "rolled_back", words)

    def _go_back(self, good: State, onset: int, attempt: Attempt | None = None) -> None:
        (attempt or good).snapshot.restore(self.model)
        self._judge.rewind(good, has_trained_on=attempt is not None)
        self._set_gate()
        self._resumed_at = self._next_step
        while self._bad_steps and self._bad_steps[-1] >= onset:
            self._bad_steps.pop()
        for member in self._fit.members:
            member.on_rollback()

    def _allowed_share(self) -> float:
        if self.max_bad_share is not None:
            return self.max_bad_share
        rows = self._fit.recent.batch_size if self._fit.recent else 1
        return float(np.clip(1 - (1 - _BAD_ROWS) ** rows, *_BAD_BATCHES))

    def _stopped_for_bad_data(self) -> bool:
        while self._bad_steps and self._bad_steps[0] < self._next_step - _MOST_STEPS:
            self._bad_steps.popleft()
        seen = min(self._next_step - self._first_step, _MOST_STEPS)
        if len(self._bad_steps) > self._allowed_share() * max(seen, _FEWEST_STEPS):
            self._blame_data(f"{len(self._bad_steps):,} of the last {seen:,} batches were bad")
        return bool(self.stopped)

    def _blame_data(self, how_many: str) -> None:
        event = replace(self.events[-1], kind="bad_data")
        # The weights may have collapsed before they began to overflow.
        if self._mend(self._judge.last_look(self._limits)):
            return
        self._stop(
            event,
            f"{how_many.capitalize()}, so training stopped, with weights that none of them "
            "touched. Check the data for NaN, infinite or sentinel values "
            f"({self._log.last_skipped()}). If it is clean, the loss overflows. "
            "kv.diagnose(model, x, y) checks both.",
        )

    def _stop(self, event: Event, words: str) -> None:
        self._log.add(event, "stopped", words)
        self.stopped = f"{event.description()} {words}"
        # Keras makes one more step before it looks at the flag.
        self._set_gate()
        self.model.stop_training = True

    def on_test_begin(self, logs: dict | None = None) -> None:
        # So that validation judges the mended weights. `evaluate` may also call this outside a fit.
        if self._running and self._running.is_training:
            self._fit.end_epoch()

    def before_judging(self) -> None:
        if not self.stopped:
            look = self._judge.last_look if self._fit.is_last_epoch else self._judge.quick_look
            self._mend(look(self._limits))

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        self._fit.end_epoch()
        if not self._good_in_epoch and self.events:
            # The mean of no batches is logged as 0, which would pass for a perfect loss.
            (logs or {}).update({name: math.nan for name in logs or {} if _is_of_training(name)})
            every = self._next_step - self._first_step
            if not self.stopped and len(self._bad_steps) == every >= SHORT:
                self._blame_data("every batch was bad")
        self._good_in_epoch = 0
        self._log.end_epoch(epoch)
        pace = {"caps": self._pace.caps, "ceilings": self._pace.ceilings, "limits": self._limits}
        self._backup.save(
            "state", {"events": Event.to_json(self.events), "step": self._next_step, **pace}
        )

    def on_train_end(self, logs: dict | None = None) -> None:
        # Another callback may have ended the fit in mid-collapse.
        is_cut_short = not (self._fit.is_last_epoch or self.stopped)
        if is_cut_short and self._mend(self._judge.last_look(self._limits)):
            self.model.optimizer.finalize_variable_values(self.model.trainable_weights)
        self._made_judge = None
        super().on_train_end(logs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = {**vars(TrainingGuard()), **{name: state[name] for name in _PICKLED}}


def _is_of_training(name: str) -> bool:
    return not name.startswith("val_") and name != "learning_rate"
