"""What each layer's output is like on the same few rows, again and again during a fit."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_vanish import _backend, _checks, _data, _seeds
from keras_vanish._evidence import Signal
from keras_vanish._measure import readings, survey
from keras_vanish._measure.probe import Look, Probe


class OutputWatch:
    """Takes `diagnose`'s look at a built model, in batches, and compiles it only once."""

    def __init__(self, model: keras.Model, sample: Any) -> None:
        """Refuse a sample that does not suit the model."""
        self._model, self._probe = model, Probe(model)
        self._look = self._probe.looker()
        try:
            drawn = _data.sample(model, sample, enough=(survey.LOOK_ROWS, survey.LOOK_VALUES))
            self._rows = survey.look_rows(model, drawn)
            self._x = drawn.take(slice(self._rows))[0]
            # The size of the user's batches is not known before the first step.
            self._looks(_data.fixed_batch_size(model) or 1, count=1)
        except Exception as error:
            rule = "inputs that the model can be called on"
            raise _checks.refusal("sample", rule, sample, str(error)) from error

    def follow_compile(self) -> None:
        """Other layers may be trainable now."""
        self._probe = Probe(self._model)
        self._look = self._probe.looker()

    def signals(self, batch_size: int) -> tuple[Signal, ...]:
        size = _data.fixed_batch_size(self._model) or min(batch_size, self._rows)
        looks = self._looks(size, max(self._rows // size, 1))
        tensors = {
            name: {
                # A stack's outputs have its layers on their first axis.
                key: np.concatenate(
                    [look.tensors[name][key] for look in looks], int(key == "inside")
                )
                for key in kept
            }
            for name, kept in looks[0].tensors.items()
        }
        return readings.signals(self._probe, replace(looks[0], tensors=tensors))

    def _looks(self, size: int, count: int) -> list[Look]:
        def batch(start: int) -> Any:
            return _data.map_leaves(lambda array: array[start : start + size], self._x)

        with _seeds.preserved_random_state(), _backend.preserved_buffers(self._model):
            values = self._probe.values()
            return [self._look(*values, batch(index * size)) for index in range(count)]
