"""All that is known of one model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_vanish._evidence.data import Data, Input, Scale
from keras_vanish._evidence.model import Head, Layer, Optimizer, Signal
from keras_vanish._evidence.training import Autopsy, Budget, Change, Score, Trial
from keras_vanish._progress import Progress

# No model has this merit by the luck of its first weights.
_STARTS_WELL = 0.5


@dataclass(frozen=True)
class Evidence:
    """Per-layer arrays follow `layers`. The monitor fills only the first group, and `heads`.

    Attributes:
        has_kernel: Gains and embeddings have gradients of other sizes by design.
        unreached: Rows whose gradient was exactly zero at every step that was looked at.
        kernel_gradient_norms, kernel_norms: Without the biases.
        through_time: By recurrent layer, the norm of the gradient at each step of its input.
        symmetric: Rows whose units are all alike, and stay so.
        arrivals: The scale of what reaches each kernel from an input.
        ignores_order: Whether reversing the steps of the input changes nothing.
        constant: The loss of the best constant prediction.
        loss_error, obstacle: Why the loss could not be computed, or else a step not be taken.
        reference: What a forest of decision trees scores on the same rows.
    """

    layers: list[str]
    gradient_norms: np.ndarray
    weight_norms: np.ndarray
    loss: float = math.nan
    progress: Progress = "unknown"
    optimizer: Optimizer = field(default_factory=Optimizer)
    has_kernel: Any = True
    unreached: tuple[int, ...] = ()
    graph: tuple[Layer, ...] = ()

    kernel_gradient_norms: np.ndarray | None = None
    kernel_norms: np.ndarray | None = None
    signals: tuple[Signal, ...] = ()
    symmetric: tuple[int, ...] = ()
    through_time: Mapping[str, np.ndarray] = field(default_factory=dict)
    broken_weights: tuple[str, ...] = ()
    heads: tuple[Head, ...] = ()
    inputs: tuple[Input, ...] = ()
    arrivals: Mapping[str, Scale] = field(default_factory=dict)
    ignores_order: bool = False
    data: Data = field(default_factory=Data)

    budget: Budget = field(default_factory=Budget)
    constant: float = math.nan
    loss_error: str | None = None
    obstacle: str | None = None
    autopsy: Autopsy | None = None
    trial: Trial | None = None
    experiments: tuple[tuple[Change, Trial], ...] = ()
    # The experiments that raised an error, and so show nothing.
    could_not_run: tuple[Change, ...] = ()
    reference: Score | None = None

    def layer(self, name: str | None) -> Layer | None:
        return next((layer for layer in self.graph if layer.name == name), None)

    def outcome(self, change: Change) -> Trial | None:
        return next((trial for tried, trial in self.experiments if tried == change), None)

    def is_untried(self, change: Change) -> bool:
        return self.outcome(change) is None and change not in self.could_not_run

    @property
    def starts_well(self) -> bool:
        """Whether the model comes trained, and already predicts well from these inputs."""
        return self.trial is not None and self.trial.first.merit >= _STARTS_WELL

    @property
    def input_size(self) -> float:
        return max((i.scale.peak for i in self.inputs if not i.embedding), default=1.0)

    @property
    def kernels(self) -> tuple[np.ndarray, np.ndarray]:
        """The norms of the kernels' gradients and weights, or else of the whole layers'."""
        if self.kernel_gradient_norms is None or self.kernel_norms is None:
            return self.gradient_norms, self.weight_norms
        return self.kernel_gradient_norms, self.kernel_norms

    @property
    def sensitivity(self) -> np.ndarray:
        """The relative change of the loss for a relative change of each layer's kernels.

        It has no units, so it does not depend on the size or the scale of a layer, and it is
        within a few decades of 1 in every layer of a network that trains.
        """
        with np.errstate(all="ignore"):
            values = np.multiply(*self.kernels) / abs(self.loss)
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
        if self.kernel_gradient_norms is not None:
            result["kernel_gradient_norm"] = np.where(self.has_kernel, self.kernels[0], np.nan)
        return result | by_layer(self.signals, len(self.layers))


def by_layer(signals: tuple[Signal, ...], layers: int) -> dict[str, np.ndarray]:
    """Return each figure of the signals as an array with one value for each layer."""
    fields = {
        "output_rms": "rms",
        "output_spread": "spread",
        "dead": "dead",
        "saturated": "saturated",
    }
    result = {key: np.full(layers, np.nan) for key in fields if signals}
    for key, values in result.items():
        for signal in signals:
            # A layer's own output comes first; an activation after it fills in the rest.
            if signal.row >= 0 and np.isnan(values[signal.row]):
                values[signal.row] = getattr(signal, fields[key])
    return result
