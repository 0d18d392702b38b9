"""What the rules judge: plain NumPy, whether it came from `diagnose` or from the monitor."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_vanish._progress import Progress


@dataclass(frozen=True)
class Signal:
    """One layer's output on a batch.

    Attributes:
        row: The layer with trainable weights that produced it, or the last one before it.
        spread: The root mean square of each value's deviation between samples.
        dead: The share of units that are zero for every sample. NaN unless a rectifier.
        saturated: The share of values on a flat end. NaN unless a bounded activation.
    """

    name: str
    row: int
    rms: float
    spread: float
    dead: float = math.nan
    saturated: float = math.nan
    is_output: bool = False


@dataclass
class Evidence:
    """Per-layer arrays follow `layers`. The monitor can fill only the first group."""

    layers: list[str]
    gradient_norms: np.ndarray
    weight_norms: np.ndarray
    loss: float
    progress: Progress
    adaptive: bool

    signals: list[Signal] = field(default_factory=list)
    input_size: float = 1.0
    # Layers whose gradient was exactly zero at every step, and whose units are all alike.
    unreached: list[int] = field(default_factory=list)
    symmetric: list[int] = field(default_factory=list)
    # Layers that hold a kernel. Gains and embeddings have gradients of other sizes by design.
    has_kernel: Any = True

    @property
    def sensitivity(self) -> np.ndarray:
        """The relative change of the loss for a relative change of each layer's weights.

        It has no units, so it does not depend on the size or the scale of a layer, and it is
        within a few decades of 1 in every layer of a network that trains.
        """
        with np.errstate(all="ignore"):
            values = self.gradient_norms * self.weight_norms / abs(self.loss)
        # A branch that starts at zero is healthy, and so are the zeros that it sends back.
        usable = (values > 0) & self.has_kernel
        return np.where(usable, values, np.nan)

    def measurements(self) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):
            result = {
                "gradient_norm": self.gradient_norms,
                "weight_norm": self.weight_norms,
                "gradient_over_weight": self.gradient_norms / self.weight_norms,
                "sensitivity": self.sensitivity,
            }
        fields = {
            "output_rms": "rms",
            "output_spread": "spread",
            "dead": "dead",
            "saturated": "saturated",
        }
        for key, name in fields.items() if self.signals else ():
            result[key] = np.full(len(self.layers), np.nan)
            for signal in self.signals:
                # A layer's own output comes first; an activation after it fills in the rest.
                if signal.row >= 0 and np.isnan(result[key][signal.row]):
                    result[key][signal.row] = getattr(signal, name)
        return result
