"""Measure a model as it stands against the best constant prediction, for the callbacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_vanish import _backend, _data, _seeds
from keras_vanish._backend import keras_internals
from keras_vanish._data import to_numpy, to_tensors
from keras_vanish._evidence import Head
from keras_vanish._measure import losses, yardstick
from keras_vanish._progress import Standing

# This many batches are run. Of small ones more are, up to the rows and values below, so that a
# rare class still turns up. No pass takes more rows than the user's own.
_FEWEST_BATCHES = 16
_MOST_BATCHES = 128
_WANTED_ROWS = 4096
_WANTED_VALUES = 2**18


@dataclass(frozen=True)
class Measured:
    standing: Standing
    heads: list[Head]


def measure(
    model: keras.Model, loss: Any, draw: Callable, weights: list[tuple], *, training: bool = True
) -> Measured:
    """Measure the model as it would be with `weights`. It is not changed.

    Args:
        loss: From `keras_internals.copy_of_loss`.
        draw: Returns the `Sample` to measure on.
        weights: Pairs of a variable and its value. Variables not named keep their own.
        training: The default, because BatchNormalization's moving statistics lag behind.
    """
    try:
        with _seeds.preserved_random_state(), _backend.preserved_buffers(model):
            return _measure(model, loss, draw(), weights, training)
    except Exception as error:  # Any model that `fit` can train gets here, a GAN too.
        why = f"its loss could not be computed outside `train_step` ({type(error).__name__})"
        return Measured(Standing(obstacle=why), [])


def _measure(
    model: keras.Model, loss: Any, sample: _data.Sample, weights: list[tuple], training: bool
) -> Measured:
    # Regularizers read a weight from the scope alone, so every weight must be in it.
    given = {id(variable): value for variable, value in weights}
    mapping = [(w, ops.convert_to_tensor(given.get(id(w), w.value))) for w in model.weights]
    options = {"training": training} if keras_internals.takes_training(model) else {}
    size = _data.fixed_batch_size(model) or sample.batch_size
    wanted = min(_WANTED_ROWS, _WANTED_VALUES // max(sample.width, 1)) // size
    count = min(max(wanted, _FEWEST_BATCHES), _MOST_BATCHES)
    reader, batches = yardstick.MaskReader(), []
    for start in range(0, sample.rows - size + 1, size)[:count]:
        with keras.StatelessScope(mapping, collect_losses=True):
            outputs = model(to_tensors(sample.take(slice(start, start + size))[0]), **options)
            batches.append(to_numpy((outputs, reader.read(outputs))))
            penalties = float(yardstick.penalties(model))
        if start + size >= yardstick.affordable_rows(outputs):
            break
    outputs, masks = _data.map_leaves(lambda *parts: np.concatenate(parts), *batches)
    found = losses.heads(model, loss, outputs, sample.targets)
    with keras.StatelessScope(mapping, collect_losses=True):
        rows = sample.take(slice(size * len(batches)))
        stick = yardstick.Yardstick(model, loss, rows, outputs, masks, found)
        if stick.has_room:
            return Measured(Standing(stick.skill(outputs), stick.constant + penalties), found)
    why = "on the rows seen, its loss is the same for a constant and for a perfect prediction"
    return Measured(Standing(obstacle=why), found)
