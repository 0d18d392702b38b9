"""Early stopping that says why."""

import math
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any

from keras_vanish import _checks, _metrics, _optimizers, _progress
from keras_vanish._fit.callback import FitCallback
from keras_vanish._fit.snapshot import Snapshot
from keras_vanish._show import tables
from keras_vanish.callbacks import _stop_rules
from keras_vanish.callbacks._stop_rules import Point

_EXPLANATIONS = {
    "target": "{monitor} reached the target",
    "plateau": "{monitor} has stopped improving",
    "overfitting": "{monitor} is getting worse while the training loss falls",
    "never_learned": "the model does no better than a constant prediction",
    "diverged": "the loss or the monitored value is NaN, infinite or blown up",
}
_UNMEASURED = "{monitor} has made no real progress in this fit"
_NEXT_STEPS = {
    "never_learned": " Run kv.diagnose(model, x, y) to find the cause.",
    "diverged": " Lower the learning rate, or run kv.diagnose(model, x, y) on a fresh model.",
}


@dataclass
class _Run:
    """What the stopper remembers within one fit. `sign` is -1 if higher values are better."""

    sign: int
    points: list[Point] = field(default_factory=list)
    best: Point | None = None
    weights: Snapshot | None = None
    saved_epochs: list[int] = field(default_factory=list)
    to_beat: float = math.inf
    wait: int = 0
    # The number and the loss of the earliest batch seen in this epoch.
    first_batch: tuple[float, float] = (math.inf, math.nan)
    # Why the model could not be compared with a constant prediction.
    caveat: str = ""


class PlateauStopping(FitCallback):
    """Stops training at a target, on a plateau or on divergence, and says which.

    Args:
        monitor: The metric to follow.
        patience: How many validated epochs without improvement to wait.
        min_delta: The smallest improvement that counts, as a fraction of the value to beat.
        target: Stop as soon as the metric is this good.
        restore_best_weights: End with the weights of the best epoch, whether the fit is stopped,
            runs out of epochs or is interrupted by Ctrl-C.
        mode: "min", "max", or "auto" for a loss or a metric that says which is better.
        relative: False makes `min_delta` an absolute amount.
        start_from_epoch: Before this epoch only divergence stops the run.
        verbose: 1 prints `message` on stopping; 0 is silent.

    Attributes:
        reason: "target", "plateau", "overfitting", "never_learned", "diverged", or None if the
            epochs ran out.
        best: The best value of the metric. None until there is a finite one.
        best_epoch: The epoch of `best`, counted from 0.
        stopped_epoch: The epoch at which it stopped the run, or None.
        message: One line that says all this.
    """

    needs_batches = True

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 10,
        min_delta: float = 1e-3,
        target: float | None = None,
        restore_best_weights: bool = True,
        mode: str = "auto",
        relative: bool = True,
        start_from_epoch: int = 0,
        verbose: int = 1,
    ) -> None:
        super().__init__()
        if not isinstance(monitor, str) or not monitor:
            raise _checks.refusal("monitor", "a metric's name", monitor, "Try monitor='val_loss'.")
        self.monitor = monitor
        self.patience = _checks.integer("patience", patience, 10, low=0)
        self.min_delta = _checks.number("min_delta", min_delta, 1e-3)
        self.target = None if target is None else _checks.number("target", target, 0.1, -math.inf)
        self.restore_best_weights = _checks.flag("restore_best_weights", restore_best_weights)
        self.mode = _checks.choice("mode", mode, ("auto", "min", "max"))
        self.relative = _checks.flag("relative", relative)
        self.start_from_epoch = _checks.integer("start_from_epoch", start_from_epoch, 0, low=0)
        self.verbose = _checks.choice("verbose", verbose, (1, 0))
        self.reason: str | None = None
        self.best: float | None = None
        self.best_epoch: int | None = None
        self.stopped_epoch: int | None = None
        self.message = ""
        self._run = _Run(sign=1)

    def on_train_begin(self, logs: dict | None = None) -> None:
        sign = _metrics.sign(self.model, self.monitor, self.mode)
        super().on_train_begin(logs)
        self.reason = self.best = self.best_epoch = self.stopped_epoch = None
        self.message, self._run = "", _Run(sign)
        if self.monitor.startswith("val_") and _metrics.is_from_keras(self.model, self.monitor):
            self._fit.require_validation(self.monitor)

    def start(self, epoch: int) -> None:
        run = self._run
        for saved in self._backup.load_epochs(epoch):
            point = Point(*(saved[item.name] for item in fields(Point)))
            if not saved.get("is_broken"):
                self._follow(point, saved["counts"])
            if saved.get("reason"):
                run.caveat = saved["caveat"]
                self._stop(saved["reason"], point.epoch)
        if run.best and self.restore_best_weights:
            run.saved_epochs = [run.best.epoch]
            run.weights = Snapshot.load(self.model, self._backup, f"best_{run.best.epoch}")
            if run.weights:
                self._fit.catch_ctrl_c()
            else:
                # A best epoch whose weights are lost cannot be restored, so the search starts anew.
                run.best, run.to_beat, self.best, self.best_epoch = None, math.inf, None, None

    def on_epoch_begin(self, epoch: int, logs: dict | None = None) -> None:
        super().on_epoch_begin(epoch, logs)
        self._run.first_batch = (math.inf, math.nan)

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        # Background dispatch may deliver batches out of order.
        if logs and "loss" in logs and batch < self._run.first_batch[0]:
            self._run.first_batch = (batch, float(logs["loss"]))

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        logs, run = logs or {}, self._run
        if self.reason:
            return  # The fit was stopped, crashed, and was resumed for a last batch.
        if self.monitor not in logs:
            if self._awaits_validation(epoch, logs):
                return
            raise _metrics.missing(self.monitor, logs)
        error = run.sign * _metrics.value(logs, self.monitor)
        # A custom step may log no "loss". An error that is followed then stands in for it.
        loss = float(logs.get("loss", error if run.sign > 0 else math.nan))
        point = Point(epoch, error, loss, run.first_batch[1])
        loss_counts = "loss" in logs and not _optimizers.scales_loss(self.model.optimizer)
        is_broken = not math.isfinite(error) or (loss_counts and not math.isfinite(loss))
        counts = epoch >= self.start_from_epoch and self._fit.is_settled
        if not is_broken and self._follow(point, counts) and self.restore_best_weights:
            self._keep_weights(epoch)
        reason = "diverged" if is_broken else self._reason_to_stop(counts)
        state = {"counts": counts, "is_broken": is_broken, "reason": reason, "caveat": run.caveat}
        self._backup.save(f"epoch_{epoch}", {**vars(point), **state})
        if reason:
            self._stop(reason, epoch)

    def _awaits_validation(self, epoch: int, logs: dict) -> bool:
        """Say whether `validation_freq` skipped this epoch and the metric may yet appear."""
        if not (validated := self._fit.validated):
            skipped = not any(name.startswith("val_") for name in logs)
        else:
            skipped = not validated(epoch) and any(map(validated, self._fit.epochs))
        return self.monitor.startswith("val_") and skipped

    def _follow(self, point: Point, counts: bool) -> bool:
        """Take in one epoch, and say whether it is the best so far."""
        run = self._run
        run.points.append(point)
        # The first epoch that counts replaces any best of the warm-up.
        is_first = counts and run.to_beat == math.inf
        if run.best is None or is_first or point.error < run.best.error:
            run.best = point
            self.best, self.best_epoch = run.sign * point.error, point.epoch
        if counts:
            margin = self.min_delta * (abs(run.to_beat) if self.relative else 1.0)
            if is_first or point.error < run.to_beat - margin:
                run.to_beat, run.wait = point.error, 0
            else:
                run.wait += 1
        return run.best is point

    def _reason_to_stop(self, counts: bool) -> str:
        run = self._run
        is_over = run.wait >= max(self.patience, 1)
        standing = cache(lambda: self._fit.measure().standing)
        # The training loss may leap by design, as when a second one is switched on.
        has_improved = len(run.points) > 1 and run.best is run.points[-1]
        if not has_improved and _stop_rules.diverged(run.points, standing, is_over):
            return "diverged"
        if counts and self.target is not None and run.points[-1].error <= run.sign * self.target:
            return "target"
        if not (is_over and run.best):
            return ""
        skill, run.caveat = standing().skill, standing().obstacle
        if run.weights and not math.isnan(skill) and not _progress.learned(skill):
            # The model may have learned, and then collapsed.
            skill = max(skill, self._fit.measure(run.weights).standing.skill)
        return _stop_rules.why_stalled(run.points, run.best, self.monitor, run.sign, skill)

    def _keep_weights(self, epoch: int) -> None:
        run = self._run
        averaged = self.monitor.startswith("val_") and self._fit.validates_averages
        run.weights = Snapshot.take(self.model, averaged)
        run.weights.save(self._backup, f"best_{epoch}")
        self._fit.catch_ctrl_c()
        # The model's own backup may be one epoch behind ours, so the previous best stays.
        run.saved_epochs.append(epoch)
        if len(run.saved_epochs) > 2:
            self._backup.remove(f"best_{run.saved_epochs.pop(0)}")

    def _stop(self, reason: str, epoch: int) -> None:
        self.reason, self.stopped_epoch = reason, epoch
        self.model.stop_training = True

    def on_interrupt(self) -> None:
        self._conclude("Training was interrupted.", speaks=bool(self._run.weights))

    def on_train_end(self, logs: dict | None = None) -> None:
        self._conclude("Training ended with no reason to stop early.", speaks=bool(self.reason))

    def _conclude(self, ending: str, speaks: bool) -> None:
        run = self._run
        if self.stopped_epoch is not None:
            is_unmeasured = self.reason == "never_learned" and run.caveat
            why = _UNMEASURED if is_unmeasured else _EXPLANATIONS[str(self.reason)]
            why = why.format(monitor=self.monitor)
            ending = f"Stopped after epoch {self.stopped_epoch + 1} ({self.reason}): {why}."
        if self.best_epoch is not None:
            ending += f" Best: {self.best:.4g} in epoch {self.best_epoch + 1}"
            ending += ", restored." if run.weights else "."
        if run.caveat:
            ending += f" The model was not compared with a constant, because {run.caveat}."
        self.message = ending + _NEXT_STEPS.get(str(self.reason), "")
        if run.weights:
            run.weights.restore(self.model)
            run.weights = None
        if self.verbose and speaks:
            print(tables.printable(self.message))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": _Run(sign=1)}
