"""Early stopping that says why."""

import math

import keras
import numpy as np

from keras_vanish import _checks, _metrics
from keras_vanish.callbacks import _stop_rules
from keras_vanish.callbacks._base import FitCallback
from keras_vanish.callbacks._stop_rules import Point

_EXPLANATIONS = {
    "target": "{monitor} reached the target",
    "plateau": "{monitor} has stopped improving",
    "overfitting": "{monitor} is getting worse while the training loss falls",
    "never_learned": "{monitor} has made no real progress since the start",
    "diverged": "the loss or {monitor} is NaN, infinite or blown up",
}
_NEXT_STEPS = {
    "never_learned": " Run kv.diagnose(model, x, y) to find the cause.",
    "diverged": " Lower the learning rate, or run kv.diagnose(model, x, y) on a fresh model.",
}


class PlateauStopping(FitCallback):
    """Stops training at a target, on a plateau or on divergence, and says which.

    Args:
        monitor: The metric to follow.
        patience: How many validated epochs without improvement to wait.
        min_delta: The smallest improvement that counts, as a fraction of the value to beat.
        target: Stop as soon as the metric is this good.
        restore_best_weights: End with the weights of the best epoch, however the fit ends.
        mode: "min", "max", or "auto" to infer it from the metric.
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
        self._reset()

    def _reset(self) -> None:
        self.reason: str | None = None
        self.best: float | None = None
        self.best_epoch: int | None = None
        self.stopped_epoch: int | None = None
        self.message = ""
        self._points: list[Point] = []
        self._best_point: Point | None = None
        self._best_weights: list[np.ndarray] | None = None
        self._saved_epochs: list[int] = []
        self._to_beat, self._wait, self._sign = math.inf, 0, 1

    def on_train_begin(self, logs: dict | None = None) -> None:
        super().on_train_begin(logs)
        self._reset()

    def start(self, epoch: int) -> None:
        for saved in self._backup.load_epochs(epoch):
            self._sign, counts = saved.pop("sign"), saved.pop("counts")
            self._follow(Point(**saved), counts)
        if self.best_epoch is not None:
            self._best_weights = list(self._backup.load(f"best_{self.best_epoch}").values()) or None
            self._saved_epochs = [self.best_epoch]

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        logs = logs or {}
        if self.monitor not in logs:
            if self._awaits_validation(epoch, logs):
                return
            raise _metrics.missing(self.monitor, list(logs))
        self._sign = _metrics.sign(self.model, self.monitor, self.mode)
        point = Point(
            epoch,
            self._sign * float(logs[self.monitor]),
            float(logs.get("loss", math.nan)),
            self._batch_loss("first"),
            self._batch_loss("last"),
        )
        skips_overflows = isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)
        if _stop_rules.is_broken(point, logs, skips_overflows):
            self._stop("diverged", epoch)
            return
        counts = epoch >= self.start_from_epoch
        best = self._follow(point, counts)
        if best is point and self.restore_best_weights:
            self._keep_weights(epoch)
        self._backup.save(f"epoch_{epoch}", {**vars(point), "sign": self._sign, "counts": counts})
        if self._sign > 0 and _stop_rules.blown_up(self._points, best):
            self._stop("diverged", epoch)
        elif counts and self.target is not None and point.error <= self._sign * self.target:
            self._stop("target", epoch)
        elif self._wait >= max(self.patience, 1):
            chance = _metrics.chance_loss(self.model)
            reason = _stop_rules.why_stalled(self._points, best, self.monitor, self._sign, chance)
            self._stop(reason, epoch)

    def _awaits_validation(self, epoch: int, logs: dict) -> bool:
        """Say whether `validation_freq` skipped this epoch and the metric may yet appear."""
        return (
            self.monitor.startswith("val_")
            and self._fit["validates"]
            and self._fit.get("validation_freq", 1) != 1
            and not any(name.startswith("val_") for name in logs)
        )

    def _follow(self, point: Point, counts: bool) -> Point:
        """Take in one epoch, and return the best so far."""
        self._points.append(point)
        # The first epoch that counts replaces any best of the warm-up.
        is_first = counts and self._to_beat == math.inf
        if self._best_point is None or is_first or point.error < self._best_point.error:
            self._best_point = point
            self.best, self.best_epoch = self._sign * point.error, point.epoch
        if counts:
            margin = self.min_delta * (abs(self._to_beat) if self.relative else 1.0)
            if is_first or point.error < self._to_beat - margin:
                self._to_beat, self._wait = point.error, 0
            else:
                self._wait += 1
        return self._best_point

    def _keep_weights(self, epoch: int) -> None:
        self._best_weights = self.model.get_weights()
        self._backup.save(f"best_{epoch}", {str(i): w for i, w in enumerate(self._best_weights)})
        # The model's own backup may be one epoch behind ours, so the previous best stays.
        self._saved_epochs.append(epoch)
        if len(self._saved_epochs) > 2:
            self._backup.remove(f"best_{self._saved_epochs.pop(0)}")

    def _stop(self, reason: str, epoch: int) -> None:
        self.reason, self.stopped_epoch = reason, epoch
        self.model.stop_training = True

    def on_train_end(self, logs: dict | None = None) -> None:
        if self.stopped_epoch is None:
            self.message = "Training ended with no reason to stop early."
        else:
            why = _EXPLANATIONS[str(self.reason)].format(monitor=self.monitor)
            self.message = f"Stopped after epoch {self.stopped_epoch + 1} ({self.reason}): {why}."
        if self.best_epoch is not None:
            self.message += f" Best: {self.best:.4g} in epoch {self.best_epoch + 1}"
            self.message += ", restored." if self._best_weights else "."
        self.message += _NEXT_STEPS.get(str(self.reason), "")
        if self._best_weights:
            self.model.set_weights([np.asarray(weight) for weight in self._best_weights])
            self._best_weights = None
        if self.verbose and self.reason:
            print(self.message)
