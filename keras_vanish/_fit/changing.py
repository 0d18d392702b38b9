"""Which variables training changes. The step itself shows that, when it is traced or first run.

No flag does: a quantised kernel is as non-trainable as BatchNormalization's statistics, and a
custom step may update a frozen copy of the network.
"""

from typing import Any

import keras
import numpy as np

from keras_vanish import _backend, _optimizers
from keras_vanish._backend import keras_internals
from keras_vanish._fit.snapshot import Snapshot


class ChangingVariables:
    """Trainable weights, the optimizers' state, and all else of the model that a step assigns."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._assigned: dict[int, keras.Variable] = {}
        self._seen: set[int] = set()
        self._at_start: dict[int, Any] = {}
        self._first_values: list[tuple[keras.Variable, np.ndarray]] = []

    def variables(self) -> list:
        model = self._model
        slots = (v for found in _optimizers.held_by(model) for v in _optimizers.state(found))
        every = (*model.trainable_variables, *self._assigned.values(), *slots)
        return [*{id(variable): variable for variable in every}.values(), *_backend.buffers(model)]

    def begin(self) -> None:
        """Call it before the first step. On JAX the variables are empty when that is traced."""
        self._at_start = {id(v): v.value for v in self._model.non_trainable_variables}
        self._first_values = []

    def note_assignment(self, variable: keras.Variable) -> None:
        """Call it inside the step, before the variable changes."""
        if id(variable) in self._seen:
            return
        self._seen.add(id(variable))
        # Metrics are assigned too.
        if any(variable is own for own in self._model.non_trainable_variables):
            self._assigned[id(variable)] = variable
            self._keep_first_values([variable])

    def build(self, update: _backend.Update) -> None:
        """Build an optimizer as its first update would, so that its start can be kept."""
        optimizer = update.optimizer
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(update.variables)
            optimizer.built = True
            self._keep_first_values([*update.variables, *_optimizers.state(optimizer)])

    def _keep_first_values(self, variables: list[keras.Variable]) -> None:
        with _backend.outside_graphs():
            for variable in variables:
                value = self._at_start.get(id(variable), keras_internals.stored_value(variable))
                self._first_values.append((variable, np.array(_backend.host_view(value))))

    def take_first_values(self) -> Snapshot:
        """Return, once, the start of each variable that earlier snapshots could not know of."""
        found, self._first_values, self._at_start = self._first_values, [], {}
        return Snapshot(found)
