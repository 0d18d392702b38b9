"""Measure a model against the best constant prediction, under its own loss, on the same rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_vanish import _backend, _data, _metrics, _progress, _seeds
from keras_vanish._backend import keras_internals
from keras_vanish._data import to_numpy, to_tensors
from keras_vanish._progress import Standing
from keras_vanish.diagnosis import heads

_MAX_BATCHES = 16
# Small rows are joined into larger batches, so that a rare class still turns up.
_JOINED_ROWS, _JOINED_VALUES = 256, 2**14
# Bounds the one-hot targets of a model with a large vocabulary.
_MAX_OUTPUT_VALUES = 2**23
# Closer than this, a constant's loss and a perfect prediction's differ by rounding alone.
_NO_ROOM = 1e-5


class Constant(keras.Layer):
    """Puts `value` in the place of an output, and keeps the output's mask for the loss."""

    def __init__(self) -> None:
        super().__init__(name="constant", autocast=False)
        self.supports_masking, self.built = True, True

    def call(self, output: Any, value: Any) -> Any:
        return ops.stop_gradient(ops.zeros_like(output) + ops.cast(value, output.dtype))


@dataclass(frozen=True)
class Measured:
    standing: Standing
    heads: list[heads.Head]


def measure(model: keras.Model, loss: Any, draw: Callable, weights: list[tuple]) -> Measured:
    """Measure the model as it would be with `weights`. It is not changed.

    Args:
        loss: From `keras_internals.copy_of_loss`.
        draw: Returns the `Sample` to measure on.
        weights: Pairs of a variable and its value. Variables not named keep their own.
    """
    try:
        with _seeds.preserved_random_state(), _backend.preserved_buffers(model):
            return _measure(model, loss, draw(), weights)
    except Exception as error:  # Any model that `fit` can train gets here, a GAN too.
        why = f"its loss could not be computed outside `train_step` ({type(error).__name__})"
        return Measured(Standing(obstacle=why), [])


def output_heads(model: keras.Model, loss: Any, outputs: Any, data: tuple) -> list[heads.Head]:
    """Pair each output with its loss, targets and sample weights. Any of them may be None."""
    names, flat = _metrics.output_names(model), tree.flatten(outputs)
    losses, targets, weights = (
        _metrics.per_output(values, outputs, names) or [None] * len(flat)
        for values in (keras_internals.given_loss(loss), *data[1:])
    )
    labels = names if len(names) == len(flat) else [f"output {i}" for i in range(len(flat))]
    return [
        heads.Head(index, labels[index], None, out, targets[index], losses[index], weights[index])
        for index, out in enumerate(flat)
    ]


def _measure(model: keras.Model, loss: Any, sample: _data.Sample, weights: list[tuple]) -> Measured:
    # Regularizers read a weight from the scope alone, so every weight must be in it.
    given = {id(variable): value for variable, value in weights}
    mapping = [(w, ops.convert_to_tensor(given.get(id(w), w.value))) for w in model.weights]
    options = {"training": True} if keras_internals.takes_training(model) else {}
    found: list[heads.Head] = []
    own, penalties, with_constant, with_targets = [], [], [], []
    for end, batch in _batches(model, sample):
        # In training mode, because BatchNormalization's moving statistics lag behind.
        with keras.StatelessScope(mapping, collect_losses=True):
            outputs = model(to_tensors(batch[0]), **options)
            here = output_heads(model, loss, to_numpy(outputs), batch)
            if not found:
                pooled = sample.take(slice(affordable_rows(outputs)))
                found = output_heads(model, loss, to_numpy(outputs), pooled)
                constants = [head.constants() for head in found]
            loss_with = partial(_loss_with, model, loss, to_tensors(batch), outputs)
            own.append(loss_with({}))
            penalties.append(sum(float(ops.sum(value)) for value in model.losses))
            with_constant.append(_losses(loss_with, constants))
            targets = [head.perfect() for head in here]
            with_targets.append(_losses(loss_with, targets))
        if end >= affordable_rows(outputs):
            break
    now, constant = float(np.mean(own)), _lowest(with_constant)
    perfect = _lowest(with_targets) if all(targets) else float(np.mean(penalties))
    if math.isclose(constant, perfect, rel_tol=_NO_ROOM):
        why = "on the rows seen, its loss is the same for a constant and for a perfect prediction"
        return Measured(Standing(obstacle=why), found)
    return Measured(Standing(_progress.skill(now, constant, perfect), constant), found)


def affordable_rows(outputs: Any) -> int:
    """Return how many rows of these outputs may be held at once."""
    size = sum(math.prod(output.shape[1:]) for output in tree.flatten(outputs))
    return max(_MAX_OUTPUT_VALUES // size, 1)


def _batches(model: keras.Model, sample: _data.Sample) -> Iterator[tuple[int, tuple]]:
    joined = min(_JOINED_ROWS, _JOINED_VALUES // max(sample.width, 1), sample.rows)
    size = _data.fixed_batch_size(model) or max(sample.batch_size, joined)
    for start in range(0, sample.rows - size + 1, size)[:_MAX_BATCHES]:
        yield start + size, sample.take(slice(start, start + size))


def _loss_with(model: keras.Model, loss: Any, batch: tuple, outputs: Any, swaps: dict) -> float:
    """Return the loss when the outputs at these positions give way to other values."""
    flat = [
        Constant()(output, value=swaps[index]) if index in swaps else output
        for index, output in enumerate(tree.flatten(outputs))
    ]
    swapped = tree.pack_sequence_as(outputs, flat)
    return float(ops.sum(keras_internals.compute_loss(model, loss, batch, swapped)))


def _losses(loss_with: Callable, options: list[list[np.ndarray]]) -> list[list[float]]:
    """Return the loss under each option of each output, while the others have their last one."""
    last = {index: values[-1] for index, values in enumerate(options) if values}
    return [[loss_with({**last, index: value}) for value in options[index]] for index in last]


def _lowest(batches: list[list[list[float]]]) -> float:
    """The outputs' losses add up, so each can take its own best option."""
    means = [np.mean(output, axis=0) for output in zip(*batches)]
    return float(means[0][-1] + sum(np.fmin.reduce(options) - options[-1] for options in means))
