"""Each output of a model with its loss and targets, and the rules about the three."""

from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from keras_vanish import _constant, _metrics
from keras_vanish.diagnosis.report import Finding

_RANGES = {
    "hard_sigmoid": (0, 1),
    "relu": (0, np.inf),
    "relu6": (0, 6),
    "sigmoid": (0, 1),
    "softmax": (0, 1),
    "softplus": (0, np.inf),
    "softsign": (-1, 1),
    "tanh": (-1, 1),
    "elu": (-1, np.inf),
    "selu": (-1.76, np.inf),
}
_REGRESSION = ("huber", "log_cosh", "mean_absolute_error", "mean_squared_error")


@dataclass(frozen=True)
class Head:
    """One output.

    Attributes:
        activation: The last function applied, or None if it is not a known one.
        convolution: The last layer's class, if it is a convolution.
    """

    index: int
    name: str
    activation: str | None
    predictions: np.ndarray
    targets: np.ndarray
    loss: Any
    sample_weights: np.ndarray | None = None
    is_rescaled: bool = False
    convolution: str | None = None

    @property
    def units(self) -> int:
        return self.predictions.shape[-1] if self.predictions.ndim > 1 else 1

    @property
    def family(self) -> str:
        """Return "sparse", "categorical", "binary", "regression" or "other"."""
        name = _metrics.loss_name(self.loss)
        if name.endswith("crossentropy") and name.startswith(("sparse", "categorical", "binary")):
            return name.split("_")[0]
        return "regression" if name in _REGRESSION else "other"

    @property
    def settings(self) -> dict[str, Any]:
        return _metrics.loss_settings(self.loss)

    def cut(self, rows: int) -> "Head":
        weights = None if self.sample_weights is None else self.sample_weights[:rows]
        return replace(self, targets=self.targets[:rows], sample_weights=weights)

    def constants(self) -> list[np.ndarray]:
        """Return the predictions that ignore the inputs and may be the best such."""
        logits = bool(self.settings.get("from_logits"))
        return _constant.candidates(self.predictions, self.targets, self.sample_weights, logits)

    def perfect(self) -> list[np.ndarray]:
        return _constant.perfect(
            self.predictions, self.targets, bool(self.settings.get("from_logits"))
        )


@dataclass(frozen=True)
class HeadFix:
    """How the output layer or its loss should be. None keeps what is there."""

    activation: str | None = None
    units: int | None = None
    loss: Any = None


def mismatch(head: Head, learns: bool) -> tuple[Finding, HeadFix | None] | None:
    """Return what is wrong with an output, and the fix if there is one."""
    family = head.family
    found: tuple[str, HeadFix | None] | None = None
    if family == "regression":
        found = _regression_range(head)
    elif family != "other":
        found = _labels(head) or _probabilities(head, learns)
    if found is None:
        return None
    evidence, fix = found
    return Finding("output_mismatch", [head.name], evidence, _as_code(head, fix)), fix


def _as_code(head: Head, fix: HeadFix | None) -> str:
    if fix is None:
        return "y = np.unique(y, return_inverse=True)[1]  # labels 0, 1, ..., and a unit for each"
    lines = []
    if fix.activation or fix.units:
        activation = fix.activation or head.activation
        units = fix.units or head.units
        layer = f"{head.convolution}({units}, kernel_size" if head.convolution else f"Dense({units}"
        lines.append(f'{layer}, activation="{activation}")')
    if fix.loss is not None:
        logits = "from_logits=True" if fix.loss.get_config()["from_logits"] else ""
        lines.append(f"compile(loss=keras.losses.{type(fix.loss).__name__}({logits}))")
    return "; ".join(lines)


def _labels(head: Head) -> tuple[str, HeadFix | None] | None:
    """Check the targets' form against the loss and the number of units."""
    y, units, family = head.targets, head.units, head.family
    ignored = head.settings.get("ignore_class")
    y = y if ignored is None else np.where(y == ignored, 0, y)
    if head.settings.get("axis", -1) != -1 or y.dtype.kind not in "biuf":
        return None
    logits = bool(head.settings.get("from_logits"))
    per_sample = y[0].size * units == head.predictions[0].size
    whole, low, high = bool((y == np.round(y.astype(float))).all()), float(y.min()), float(y.max())
    seen = f"the targets run from {low:g} to {high:g}"

    def use(kind: str, count: int) -> HeadFix:
        loss = {
            "binary": keras.losses.BinaryCrossentropy,
            "categorical": keras.losses.CategoricalCrossentropy,
            "sparse": keras.losses.SparseCategoricalCrossentropy,
        }[kind](from_logits=logits)
        wanted = "linear" if logits else "sigmoid" if kind == "binary" else "softmax"
        fix = HeadFix(wanted, count if count != units else None, loss if kind != family else None)
        return replace(fix, activation=None) if wanted == head.activation else fix

    if low < 0 or (high > 1 and not (whole and per_sample)):
        if family == "categorical" and low >= 0 and not per_sample:
            return None
        return f"The loss needs class labels or probabilities, but {seen}.", None
    if not per_sample:
        columns = y.shape[-1]
        if family == "sparse":
            evidence = "The loss needs integer labels, but the targets are one-hot."
            return evidence, use("categorical", columns)
        if columns != units and y.ndim == head.predictions.ndim:
            evidence = f"The output has {units} units, but the targets have {columns}."
            return evidence, use(family, columns)
        return None
    if units == 1 and high <= 1:
        if family == "binary":
            return None
        return "A categorical loss over a single unit is constant.", use("binary", 1)
    if family != "sparse":
        evidence = (
            f"The loss needs a 0 or 1 for each of {units} units, but there is one label and {seen}."
        )
        return evidence, use("sparse", max(units, int(high) + 1))
    if high >= units:
        evidence = f"The output has {units} units, for labels below {units}, but {seen}."
        return evidence, use("sparse", int(high) + 1)
    return None


def _probabilities(head: Head, learns: bool) -> tuple[str, HeadFix] | None:
    """Check the activation against what a cross-entropy expects."""
    activation, out = head.activation, head.predictions
    wanted = "sigmoid" if head.family == "binary" else "softmax"
    if activation == "softmax" and head.units == 1:
        right = "linear" if head.settings.get("from_logits") else "sigmoid"
        return "A softmax over one unit is always 1.", HeadFix(right)
    if head.settings.get("from_logits"):
        if activation in ("sigmoid", "softmax") and not learns:
            loss = type(head.loss).from_config({**head.settings, "from_logits": False})
            evidence = f"The loss expects logits, but the output has been through a {activation}."
            return evidence, HeadFix(None if activation == wanted else wanted, loss=loss)
        if activation in _RANGES and activation not in ("sigmoid", "softmax") and not learns:
            return f"The loss expects logits, which a {activation} cuts off.", HeadFix("linear")
        return None
    if (
        activation == "softmax"
        and head.family == "binary"
        and (head.targets.sum(-1) != 1).mean() > 0.1
    ):
        return "A softmax picks one class, but samples have several labels.", HeadFix("sigmoid")
    out_of_range = (out < -1e-3).any() or (out > 1 + 1e-3).any()
    if activation in (None, "sigmoid", "softmax", "hard_sigmoid") and not out_of_range:
        return None
    evidence = (
        f"The loss expects probabilities, but the output is {activation or 'not bounded'} and "
        f"runs from {out.min():.3g} to {out.max():.3g}."
    )
    return evidence, HeadFix(wanted)


def _regression_range(head: Head) -> tuple[str, HeadFix] | None:
    y = head.targets.astype("float64")
    is_softmax = head.activation == "softmax" and y[0].size == head.predictions[0].size
    if is_softmax and not np.allclose(y.reshape(-1, head.units).sum(-1), 1, atol=0.05):
        return "A softmax sums to 1, but the targets do not.", HeadFix("linear")
    are_labels = y[0].size == 1 < head.units and y.min() >= 0 and (y == y.round()).all()
    if head.activation == "softmax" and are_labels:
        evidence = (
            "The output is a softmax and the targets are labels, but the loss is for regression."
        )
        return evidence, HeadFix(loss=keras.losses.SparseCategoricalCrossentropy())
    if head.activation == "relu" and y.any() and not head.predictions.any():
        evidence = "The output's ReLU is zero for every sample, so no gradient passes."
        return evidence, HeadFix("linear")
    low, high = _RANGES.get(head.activation or "", (-np.inf, np.inf))
    unreachable = np.mean((y - np.clip(y, low, high)) ** 2)
    if unreachable > 0.05 * y.var() and unreachable > 0:
        evidence = (
            f"A {head.activation} output stays within [{low:g}, {high:g}], but the targets run "
            f"from {y.min():.3g} to {y.max():.3g}."
        )
        return evidence, HeadFix("linear")
    return None
