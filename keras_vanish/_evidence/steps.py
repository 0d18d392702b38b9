"""What was seen in a stretch of training steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np

# The columns of `Steps.sizes`.
SIZES = LOSS, GRADIENT, STATISTICS = range(3)


@dataclass(frozen=True)
class Steps:
    """Arrays with one row for each step.

    Attributes:
        places: The step within the whole run, the epoch and the batch, each counted from 0.
        norms: The gradient's norm in each layer: NaN if none came, infinite if it was not finite.
        losses: The batch's own loss. NaN also where the step does not show it.
        rates: The learning rate of each optimizer, before any cap.
        sizes: Under a guard, the sizes of the loss, of the gradient, and of the largest change to
            a BatchNormalization's variance. Without one it has no columns.
        skipped: Whether the guard undid the step.
    """

    places: np.ndarray
    norms: np.ndarray
    losses: np.ndarray
    rates: np.ndarray
    sizes: np.ndarray
    skipped: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> "Steps":
        return Steps(*(array[rows] for array in vars(self).values()))

    def followed_by(self, *later: "Steps") -> "Steps":
        columns = zip(*(vars(steps).values() for steps in (self, *later)))
        return Steps(*map(np.concatenate, columns))

    @property
    def numbers(self) -> np.ndarray:
        return self.places[:, 0]

    @property
    def overflowed(self) -> np.ndarray:
        return np.asarray(np.isinf(self.norms).any(axis=1))
