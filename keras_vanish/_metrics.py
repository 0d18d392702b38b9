"""Which way a metric improves, and what a loss says about learning."""

import math
from typing import Any

import keras

from keras_vanish import _checks
from keras_vanish._backend import keras_internals

_HIGHER = ("acc", "auc", "cosine", "f1", "fbeta", "iou", "precision", "r2", "recall")
_LOWER = ("crossentropy", "divergence", "err", "hinge", "mae", "mape", "mse", "msle")


def sign(model: keras.Model, monitor: str, mode: str) -> int:
    """Return 1 if lower values of `monitor` are better, and -1 if higher ones are."""
    if mode != "auto":
        return 1 if mode == "min" else -1
    name = monitor.removeprefix("val_")
    if name.endswith("loss"):
        return 1
    if any(word in name.lower() for word in _HIGHER) != any(w in name.lower() for w in _LOWER):
        return -1 if any(word in name.lower() for word in _HIGHER) else 1
    direction = keras_internals.metric_direction(model, name)
    if direction is None:
        rule = f"'min' or 'max', because {monitor!r} does not say which way is better"
        raise _checks.refusal("mode", rule, mode, "Pass 'max' for a score and 'min' for an error.")
    return -1 if direction == "up" else 1


def missing(monitor: str, available: Any) -> ValueError:
    names = ", ".join(map(repr, available))
    remedy = "Choose one of them, or add the metric to `compile`."
    if monitor.startswith("val_") and not any(name.startswith("val_") for name in available):
        remedy = "Choose one of them, or pass `validation_data` or `validation_split`."
    return _checks.refusal("monitor", f"one of the available metrics ({names})", monitor, remedy)


def loss_name(loss: Any) -> str:
    """Return the snake-case name of a loss given as a string, function or object."""
    if isinstance(loss, str | dict):
        loss = keras.losses.get(loss)
    if isinstance(loss, keras.losses.Loss):
        # The instance's own name is the user's to choose.
        loss = getattr(loss, "fn", type(loss))
    return getattr(loss, "__name__", "")


def chance_loss(model: keras.Model) -> float:
    """Return the cross-entropy of guessing evenly, or NaN for any other kind of model."""
    loss, outputs = getattr(model, "loss", None), getattr(model, "outputs", None) or []
    name = "" if keras.tree.is_nested(loss) else loss_name(loss)
    if name == "binary_crossentropy":
        return math.log(2)
    if name.endswith("categorical_crossentropy") and len(outputs) == 1 and outputs[0].shape[-1]:
        return math.log(outputs[0].shape[-1])
    return math.nan


def fell(first: float, last: float, chance: float) -> bool:
    """Say whether the training loss fell by more than a noisy first batch can explain."""
    if math.isnan(chance):
        return last < first - 0.5 * abs(first)
    return last < 0.9 * min(first, chance)
