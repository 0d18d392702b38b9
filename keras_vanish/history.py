"""What `GradientMonitor` and `TrainingGuard` saw, as plain data."""

import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from keras_vanish import _checks
from keras_vanish._show import tables

_WHAT_HAPPENED = {
    "bad_data": "one more batch was bad",
    "collapse": "the loss jumped from {usual_loss:.3g} to {loss:.3g}",
    "dead_units": "the gradient fell to zero",
    "non_finite": "a value was not finite",
    "outlier": "the values of a batch were far out of line",
    "recovered": "the run was at its best again",
}
# A smaller change of the rate is that of an ordinary schedule.
_NOTABLE_CHANGE = 1.5


@dataclass(frozen=True)
class Event:
    """Something that happened in a run. Numbers count from 0, and printed ones from 1.

    Attributes:
        step: The number of batches before it in the whole run.
        batch: The batch's index in its epoch.
        kind: "non_finite", "outlier", "collapse", "dead_units", "bad_data" or "recovered".
        layer: The first layer whose gradient was not finite, or else the one where it grew most.
            For dead units, the last layer without a gradient.
        learning_rate: At that step. Of several optimizers, the highest.
        action: The guard's: "skipped", "rolled_back", "raised_rate" or "stopped". None for what
            the monitor only saw.
        usual_rate, usual_loss: For a collapse, those of the run at its best.
    """

    step: int
    epoch: int
    batch: int
    kind: str
    layer: str | None
    learning_rate: float
    action: str | None = None
    loss: float = math.nan
    usual_rate: float = math.nan
    usual_loss: float = math.nan

    def place(self) -> str:
        return f"epoch {self.epoch + 1:,}, batch {self.batch + 1:,}"

    def description(self) -> str:
        what = _WHAT_HAPPENED[self.kind].format(**vars(self))
        text = f"At {self.place()}, {what}{f', first in {self.layer}' if self.layer else ''}."
        if self.learning_rate > _NOTABLE_CHANGE * self.usual_rate:
            text += f" The rate had risen from {self.usual_rate:.3g} to {self.learning_rate:.3g}."
        return text

    @staticmethod
    def to_json(events: list["Event"]) -> str:
        return json.dumps([asdict(event) for event in events])

    @staticmethod
    def from_json(text: str) -> list["Event"]:
        return [Event(**fields) for fields in json.loads(text)]


@dataclass(frozen=True)
class EpochRecord:
    """One epoch's figures. Arrays have one column for each layer."""

    epoch: int
    steps: int
    non_finite_steps: int
    norms: np.ndarray
    weight_norms: np.ndarray
    first_step: np.ndarray
    step_norms: np.ndarray
    first_weight_norms: np.ndarray
    first_loss: float
    loss: float
    # Only with the monitor's `sample`.
    dead: np.ndarray | float = math.nan
    saturated: np.ndarray | float = math.nan
    output_spread: np.ndarray | float = math.nan

    def with_columns(self, names: list[str], wanted: list[str]) -> "EpochRecord":
        return replace(self, **{key: by_name(v, names, wanted) for key, v in vars(self).items()})


def by_name(values: Any, names: list[str], wanted: list[str], absent: float = math.nan) -> Any:
    """Reorder the columns of an array, which have these `names`. A scalar stays as it is."""
    if names == wanted or not np.ndim(values):
        return values
    columns = {name: column for column, name in enumerate(names)}
    padded = np.concatenate([values, np.full((*values.shape[:-1], 1), absent)], axis=-1)
    return padded[..., [columns.get(name, -1) for name in wanted]]


@dataclass(repr=False)
class GradientHistory:
    """Gradients by epoch and layer. NaN marks a layer that no finite gradient reached.

    Attributes:
        layers: Names of the layers with trainable weights, in model order.
        sizes: The number of trainable weights in each layer.
        events: What the guard did, or without one, each collapse that was seen.
    """

    layers: list[str] = field(default_factory=list)
    sizes: np.ndarray = field(default_factory=lambda: np.zeros(0, "int64"))
    records: list[EpochRecord] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A history that an earlier release pickled has no events.
        vars(self).update({"events": [], **state})

    def __repr__(self) -> str:
        return f"<GradientHistory of {len(self.records)} epochs and {len(self.layers)} layers>"

    def for_layers(self, layers: list[str]) -> "GradientHistory":
        """Return a history with these columns. That of a layer it lacks is NaN."""
        records = [record.with_columns(self.layers, layers) for record in self.records]
        return GradientHistory(
            layers, by_name(self.sizes, self.layers, layers, 0), records, self.events
        )

    def _stack(self, rows: list[np.ndarray]) -> np.ndarray:
        return np.vstack([np.zeros((0, len(self.layers))), *rows])

    @property
    def epochs(self) -> list[int]:
        """The epoch of each row, counted from 0."""
        return [record.epoch for record in self.records]

    @property
    def norms(self) -> np.ndarray:
        """(epochs, layers): the mean L2 norm of the gradient over the epoch's finite steps."""
        return self._stack([record.norms for record in self.records])

    @property
    def rms(self) -> np.ndarray:
        """(epochs, layers): `norms` per entry, which compares layers of different sizes."""
        return self.norms / np.sqrt(self.sizes)

    @property
    def ratios(self) -> np.ndarray:
        """(epochs, layers): `norms` over the norm of the weights at the end of the epoch."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.norms / self._stack([record.weight_norms for record in self.records])

    @property
    def first_step(self) -> np.ndarray:
        """(layers,): the norms at the first finite step."""
        seen = (r.first_step for r in self.records if r.steps > r.non_finite_steps)
        return next(seen, np.full(len(self.layers), np.nan))

    @property
    def non_finite_steps(self) -> np.ndarray:
        """(epochs,): how many steps had a NaN or infinite gradient."""
        return np.array([record.non_finite_steps for record in self.records], "int64")

    @property
    def step_norms(self) -> np.ndarray:
        """(steps, layers): the norms at every step. Empty without `per_step=True`."""
        return self._stack([record.step_norms for record in self.records])

    @property
    def dead(self) -> np.ndarray:
        """(epochs, layers): the share of rectifiers that never fire on the monitor's `sample`."""
        return self._of_outputs("dead")

    @property
    def saturated(self) -> np.ndarray:
        """(epochs, layers): the share of outputs on a flat end of their activation."""
        return self._of_outputs("saturated")

    @property
    def output_spread(self) -> np.ndarray:
        """(epochs, layers): the deviation of the outputs between rows of the `sample`."""
        return self._of_outputs("output_spread")

    def _of_outputs(self, name: str) -> np.ndarray:
        return self._stack([np.full(len(self.layers), getattr(r, name)) for r in self.records])

    def require_data(self) -> None:
        """Raise a ValueError if nothing was recorded."""
        if not self.records:
            raise ValueError(
                "The monitor has recorded no gradients. Pass it to `model.fit(callbacks=[...])` "
                "and let one epoch finish."
            )

    def plot(self, ax: Any = None, *, per_step: bool = False) -> Any:
        """Draw a heat map and the profile over depth on a pair of axes, and return the pair.

        The heat map marks gradients that were not finite, and the events. In a figure of its own,
        what was measured on a `sample` is drawn below.

        Args:
            per_step: Give the heat map a column for each step instead of each epoch.
        """
        from keras_vanish._show import plots

        self.require_data()
        if per_step and len(self.step_norms) != sum(record.steps for record in self.records):
            rule, remedy = "False unless steps were kept", "Use GradientMonitor(per_step=True)."
            raise _checks.refusal("per_step", rule, per_step, remedy)
        return plots.history(self, ax, per_step)

    def to_csv(self, path: str | os.PathLike) -> None:
        """Write one line for each epoch and layer."""
        self.require_data()
        rows = (
            (record.epoch, *values, record.non_finite_steps)
            for record, *columns in zip(self.records, self.norms, self.rms, self.ratios)
            for values in zip(self.layers, *columns)
        )
        tables.write_csv(path, ("epoch", "layer", "norm", "rms", "ratio", "non_finite_steps"), rows)
