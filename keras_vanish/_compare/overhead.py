"""Cut what `fit` spends around the steps on arrays. The results do not change."""

import math
from typing import Any

import keras

from keras_vanish import _backend, _data, _hooks
from keras_vanish._backend import keras_internals

# Steps in one call. More gain nothing, and the batches of one call are held at once.
_MIN_GROUP, _MAX_GROUP, _MAX_GROUP_VALUES = 4, 64, 2**22
# With more batches or fewer epochs, starting an epoch costs less than copying its batches.
_MAX_LIGHT_BATCHES, _MAX_LIGHT_VALUES, _MIN_LIGHT_EPOCHS = 1000, 2**24, 3


def reduce(model: keras.Model, x: Any, y: Any, epochs: int, options: dict[str, Any]) -> list:
    """Prepare a model for `fit` with these arguments, and return callbacks to add to them."""
    if _data.is_dataset(x) or options.get("steps_per_epoch") or options.get("validation_steps"):
        return []
    arrays, size = _data.leaves((x, y)), options.get("batch_size") or 32
    rows, values = arrays[0].shape[0], sum(math.prod(array.shape[1:]) for array in arrays)
    batches = int(rows * (1 - (options.get("validation_split") or 0))) // size
    callbacks = keras.tree.flatten(options.get("callbacks") or [])
    is_watched = any(_hooks.has_any(callback, _hooks.OF_BATCHES) for callback in callbacks)
    is_new = model.train_function is None and model.steps_per_execution == 1
    if is_new and not (is_watched or model.run_eagerly) and _backend.gains_from_grouping(model):
        most = min(_MAX_GROUP, _MAX_GROUP_VALUES // (size * values), batches)
        # The fewest calls, given that the steps left over may run singly.
        sizes = range(_MIN_GROUP, most + 1)
        model.steps_per_execution = min(sizes, key=lambda n: batches % n + batches // n, default=1)
    is_small = batches <= _MAX_LIGHT_BATCHES and rows * values <= _MAX_LIGHT_VALUES
    return [_Lightener()] if is_small and epochs >= _MIN_LIGHT_EPOCHS else []


class _Lightener(keras.callbacks.Callback):
    def __init__(self) -> None:
        super().__init__()
        self._has_validated = False

    def on_train_begin(self, logs: dict | None = None) -> None:
        if found := keras_internals.fit_locals(self.model):
            _backend.lighten(found["epoch_iterator"])

    def on_test_begin(self, logs: dict | None = None) -> None:
        if not self._has_validated:
            self._has_validated = True
            _backend.lighten(keras_internals.validation_iterator(self.model))
