"""A model's weights at one moment, on the host."""

from dataclasses import dataclass

import keras
import numpy as np

from keras_vanish import _backend, _optimizers
from keras_vanish._fit.backup import Backup


@dataclass(frozen=True)
class Snapshot:
    weights: list[tuple[keras.Variable, np.ndarray]]

    @classmethod
    def take(cls, model: keras.Model, averaged: bool = False) -> "Snapshot":
        """Copy the weights, or with `averaged` the optimizer's moving averages of them."""
        sources = _optimizers.moving_averages(model.optimizer) if averaged else {}
        return cls([(w, np.array(sources.get(id(w), w).numpy())) for w in model.weights])

    @classmethod
    def of(cls, variables: list) -> "Snapshot":
        return cls([(v, np.array(_backend.host_view(v.value))) for v in variables])

    def completed(self, late: "Snapshot") -> "Snapshot":
        """Add the first value given for each variable that it lacks."""
        found = {id(pair[0]): pair for pair in self.weights}
        for pair in late.weights:
            found.setdefault(id(pair[0]), pair)
        return Snapshot(list(found.values()))

    def restore(self, model: keras.Model) -> None:
        # `fit` ends by copying the moving averages over the weights, so those go back too.
        # Averages that the snapshot holds itself come later in it.
        averages = _optimizers.moving_averages(model.optimizer)
        for weight, value in self.weights:
            weight.assign(value)
            if id(weight) in averages:
                averages[id(weight)].assign(value)

    def save(self, backup: Backup, name: str) -> None:
        backup.save(name, {str(index): value for index, (_, value) in enumerate(self.weights)})

    @classmethod
    def load(cls, model: keras.Model, backup: Backup, name: str) -> "Snapshot | None":
        values = list(backup.load_arrays(name).values())
        if len(values) != len(model.weights):
            return None
        # NumPy stores the types that it does not know, such as bfloat16, as raw bytes.
        pairs = zip(model.weights, values)
        return cls([(w, a.view(w.dtype) if a.dtype.kind == "V" else a) for w, a in pairs])
