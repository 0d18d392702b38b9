"""Rules about the scale of the inputs and the targets. Pure NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_vanish._progress import Progress
from keras_vanish.diagnosis.heads import Head
from keras_vanish.diagnosis.report import Finding


@dataclass(frozen=True)
class Scale:
    """The root mean square of the largest feature, and the deviation of the liveliest one."""

    peak: float
    spread: float

    @classmethod
    def of(cls, array: np.ndarray) -> "Scale":
        values: Any = np.ma.masked_invalid(array.astype("float64"))
        values = values.reshape(len(array), -1, array.shape[-1] if array.ndim > 1 else 1)
        values = values.filled(values.mean((0, 1)).filled(0))
        peak = np.sqrt((values**2).mean((0, 1))).max()
        return cls(float(peak), float(np.sqrt(values.var(0).mean(0)).max()))

    @property
    def decades_off(self) -> float:
        """How many powers of ten separate this scale from 1. The worse fault is named first."""
        return float(np.log10(max(self.peak, 1 / (self.spread or 1))))

    def resembles(self, other: "Scale") -> bool:
        return other.peak / 3 <= self.peak <= 3 * other.peak


def unscaled_inputs(
    inputs: dict[int, Scale], arrivals: dict[str, Scale], large: float, small: float
) -> dict[int, str]:
    """Return the inputs far from unit scale, each with the first layer that gets it that way."""
    found = {}
    for index, raw in inputs.items():
        layers = [name for name, arrival in arrivals.items() if arrival.resembles(raw)]
        if layers and (raw.peak > large or 0 < raw.spread < small * max(1, raw.peak)):
            found[index] = layers[0]
    return found


def input_scale(
    inputs: dict[int, Scale], arrivals: dict[str, Scale], progress: Progress
) -> Finding | None:
    found = unscaled_inputs(inputs, arrivals, *((8, 0.05) if progress == "stalls" else (20, 0.01)))
    if progress == "learns" or not found:
        return None
    raw = inputs[next(iter(found))]
    return Finding(
        "input_scale",
        list(dict.fromkeys(found.values())),
        f"The inputs arrive with a size of {raw.peak:.3g} and a deviation of {raw.spread:.3g}. "
        "Initializers and learning rates assume about 1.",
        "norm = keras.layers.Normalization(); norm.adapt(x)  # then make it the first layer",
        {"size": raw.peak, "deviation": raw.spread, "decades_off": raw.decades_off},
    )


def target_scale(head: Head, progress: Progress) -> Finding | None:
    """Judge regression targets against what the untrained model puts out."""
    if head.family != "regression" or progress == "learns":
        return None
    targets = Scale.of(head.targets)
    y, out = head.targets.astype("float64"), head.predictions.astype("float64")
    # A model that already answers in the targets' units scales them inside.
    ratio = np.sqrt(np.mean(out**2) / (np.mean(y**2) or 1))
    in_units = head.is_rescaled or (abs(out.mean() - y.mean()) < 3 * y.std() and 0.1 < ratio < 10)
    large, small = (10, 0.05) if progress == "stalls" else (30, 0.01)
    if in_units or not (targets.peak > large or 0 < targets.spread < small):
        return None
    return Finding(
        "target_scale",
        [head.name],
        f"The targets have mean {y.mean():.3g} and deviation {y.std():.3g}, while the outputs "
        f"have mean {out.mean():.3g} and deviation {out.std():.3g}.",
        "y = (y - y.mean()) / y.std()  # and undo it after predict",
        {"mean": float(y.mean()), "deviation": float(y.std()), "decades_off": targets.decades_off},
    )
