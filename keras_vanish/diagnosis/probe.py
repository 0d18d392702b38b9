"""Run a model on values of its variables, so that the model itself never changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_vanish import _backend, _data, _structure
from keras_vanish._backend import keras_internals
from keras_vanish._data import to_numpy, to_tensors
from keras_vanish.diagnosis import standing
from keras_vanish.diagnosis.heads import Head
from keras_vanish.diagnosis.tracer import Tracer, Visit
from keras_vanish.models import _logits


@dataclass(frozen=True)
class Look:
    """One forward pass in training mode, as NumPy."""

    rows: int
    outputs: Any
    output_makers: list[Visit | None]
    visits: dict[str, Visit]
    tensors: dict[str, dict[str, np.ndarray]]


class Probe:
    """Pure functions of `(weights, state, batch)`, for one model and one sample of data."""

    def __init__(self, model: keras.Model, sample: _data.Sample) -> None:
        self.model, self.sample = model, sample
        self.parts = _structure.parts(model)
        self.table = _structure.LayerTable(model)
        self.trainable = [variable for _, variable in self.table.members]
        self._fixed = [v for v in model.variables if id(v) not in self.table.rows]
        self.weights, self.state = (
            to_tensors([variable.numpy().copy() for variable in variables])
            for variables in (self.trainable, self._fixed)
        )
        self.loss = keras_internals.copy_of_loss(model)
        self._placed = standing.Constant()
        self._guesses: list[np.ndarray | None] = []
        self.gradients = _backend.compiled(self._gradients)
        # Without loss scaling, healthy float16 gradients round to zero.
        is_half = any(part.layer.compute_dtype == "float16" for part in self.parts)
        self._loss_scale = 128.0 if is_half else 1.0

    @contextmanager
    def _scope(self, weights: list, state: list) -> Iterator[keras.StatelessScope]:
        mapping = [*zip(self.trainable, weights), *zip(self._fixed, state)]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            yield scope

    def _forward(self, x: Any) -> Any:
        options = {"training": True} if keras_internals.takes_training(self.model) else {}
        with _logits.unchecked():
            return self.model(x, **options)

    def look(self, rows: int) -> Look:
        tracer = Tracer(self.parts)
        makers: list[Visit | None] = []

        def forward(weights: list, state: list, x: Any) -> tuple:
            with self._scope(weights, state), tracer.watching():
                outputs = self._forward(x)
            makers[:] = [tracer.maker_of(output) for output in tree.flatten(outputs)]
            return outputs, tracer.tensors

        x = to_tensors(self.sample.take(slice(rows))[0])
        outputs, tensors = to_numpy(_backend.compiled_once(forward)(self.weights, self.state, x))
        return Look(rows, outputs, makers, tracer.visits, tensors)

    def prepare_loss(self, look: Look, heads: list[Head]) -> None:
        """Choose each output's best constant. None stands for the batch's mean output."""
        flat = tree.flatten(look.outputs)
        self._guesses = [None] * len(flat)
        if self.loss is None:
            return
        rows = min(self.sample.rows, standing.affordable_rows(flat))
        _, y, weights = to_tensors((None, *self.sample.take(slice(rows))[1:]))
        constants = [output.mean(0) for output in flat]

        def loss_with(index: int, value: np.ndarray) -> float:
            constants[index] = value
            tiled = [np.repeat(constant[None], rows, 0) for constant in map(np.asarray, constants)]
            outputs = to_tensors(tree.pack_sequence_as(look.outputs, tiled))
            return np.nan_to_num(float(ops.sum(self.loss(y, outputs, weights))), nan=np.inf)

        # This also builds the loss, which cannot make its variables while traced.
        for head in heads:
            _, *options = head.cut(rows).constants()
            best = min(options, key=partial(loss_with, head.index), default=None)
            self._guesses[head.index] = best
        if not self.loss.built and tree.is_nested(look.outputs):
            loss_with(0, constants[0])

    def _constant(self, outputs: Any) -> Any:
        flat = [
            self._placed(output, value=ops.mean(output, 0) if guess is None else guess)
            for output, guess in zip(tree.flatten(outputs), self._guesses)
        ]
        return tree.pack_sequence_as(outputs, flat)

    def _gradients(self, weights: list, state: list, batch: tuple) -> tuple:
        """Return [loss, loss of a constant prediction, penalties in both], gradients and state."""

        def losses(weights: list) -> tuple:
            with self._scope(weights, state) as scope:
                outputs = self._forward(batch[0])
                loss = keras_internals.compute_loss(self.model, self.loss, batch, outputs)
                constant = self._constant(outputs)
                constant = keras_internals.compute_loss(self.model, self.loss, batch, constant)
                values = [loss, constant, sum(map(ops.sum, self.model.losses), 0.0)]
            values = ops.stack([ops.cast(ops.sum(value), "float32") for value in values])
            new_state = [scope.get_current_value(variable) for variable in self._fixed]
            return loss * self._loss_scale, (values, new_state)

        (values, state), grads = _backend.value_and_grad(losses, weights)
        if self._loss_scale != 1:
            grads = [grad / self._loss_scale for grad in grads]
        return values, grads, state

    def norms(self, grads: list) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.table.norms(to_numpy(grads)) / self.table.update_scales
