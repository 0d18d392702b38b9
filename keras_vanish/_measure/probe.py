"""Run a model on values of its variables, so that the model itself never changes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_vanish import _backend
from keras_vanish._backend import keras_internals
from keras_vanish._data import to_numpy, to_tensors
from keras_vanish._graph import families, structure
from keras_vanish._measure import yardstick
from keras_vanish._measure.tracer import Tracer, Visit
from keras_vanish.layers import _logits

# Without loss scaling, healthy float16 gradients round to zero.
_HALF_LOSS_SCALE = 128.0
# From this many steps on, the time that XLA saves in a trial pays for its compiling.
_LONG_LOOP = 200


@dataclass(frozen=True)
class Look:
    """One forward pass in training mode, as NumPy."""

    inputs: Any
    outputs: Any
    output_makers: list[Visit | None]
    visits: dict[str, Visit]
    tensors: dict[str, dict[str, np.ndarray]]

    @property
    def last_layers(self) -> set[str]:
        return {visit.maker().part.name for visit in self.output_makers if visit}


class Probe:
    """Pure functions of `(weights, state, batch)` for one model.

    Args:
        patches: Makes the model behave in another way while it is called.
    """

    def __init__(
        self, model: keras.Model, patches: Callable[[], AbstractContextManager] = nullcontext
    ) -> None:
        self.model, self.patches = model, patches
        self.parts = structure.parts(model)
        self.table = structure.LayerTable(model)
        self.trainable = [variable for _, variable in self.table.members]
        self.fixed = [v for v in model.variables if id(v) not in self.table.rows]
        self.loss = keras_internals.copy_of_loss(model)
        is_half = any(part.layer.compute_dtype == "float16" for part in self.parts)
        self.loss_scale = _HALF_LOSS_SCALE if is_half else 1.0
        self._masks = yardstick.MaskReader()
        self._predict = {
            mode: self.compiled(partial(self._outputs, mode)) for mode in (False, True)
        }

    def compiled(self, function: Callable) -> Callable:
        # TensorFlow counts the traces of one method across all models, and warns of many.
        return function if self.model.run_eagerly else _backend.compiled(partial(function))

    @property
    def has_long_loops(self) -> bool:
        """Whether XLA would make a step several times as fast, and is sure to take it."""
        inside = keras_internals.all_layers(self.model)
        lengths = [
            (*keras_internals.built_shape(x), 0, 0)[1]
            for x in inside
            if isinstance(x, keras.layers.RNN)
        ]
        is_known = all(
            families.is_known(x) and x.supports_jit and not isinstance(x, keras.layers.Lambda)
            for x in inside
        )
        return (
            is_known and not self.model.run_eagerly and any((n or 0) >= _LONG_LOOP for n in lengths)
        )

    def compiled_once(self, function: Callable) -> Callable:
        return function if self.model.run_eagerly else _backend.compiled_once(function)

    def values(self, variables: list[keras.Variable] | None = None) -> tuple[list, list]:
        """Return the model's weights and its other state, or those of a copy's `variables`."""
        own = self.model.variables
        source = dict(zip(map(id, own), own if variables is None else variables))
        weights, state = (
            to_tensors([source[id(v)].numpy() for v in part])
            for part in (self.trainable, self.fixed)
        )
        return weights, state

    @contextmanager
    def scope(self, weights: list, state: list) -> Iterator[keras.StatelessScope]:
        mapping = [*zip(self.trainable, weights), *zip(self.fixed, state)]
        with (
            _backend.bound_modules(self.model, mapping),
            keras.StatelessScope(mapping, collect_losses=True) as scope,
            self.patches(),
            _logits.unchecked(),
        ):
            yield scope

    def forward(self, x: Any, training: bool = True) -> Any:
        takes_it = keras_internals.takes_training(self.model)
        return self.model(x, training=training) if takes_it else self.model(x)

    def look(self, weights: list, state: list, x: Any) -> Look:
        return self.looker()(weights, state, x)

    def looker(self) -> Callable[[list, list, Any], Look]:
        """Return a `look` for repeated use on inputs of one shape."""
        tracer = Tracer(self.parts)
        makers: list[Visit | None] = []

        @self.compiled_once
        def forward(weights: list, state: list, x: Any) -> tuple:
            with self.scope(weights, state), tracer.watching():
                outputs = self.forward(x)
            makers[:] = [tracer.maker_of(output) for output in tree.flatten(outputs)]
            return outputs, tracer.tensors

        def look(weights: list, state: list, x: Any) -> Look:
            outputs, tensors = to_numpy(forward(weights, state, to_tensors(x)))
            return Look(x, outputs, makers, tracer.visits, tensors)

        return look

    def predict(self, weights: list, state: list, x: Any, training: bool) -> tuple:
        """Return the outputs, their masks, and the sum of the penalties and `add_loss` terms."""
        return self._predict[training](weights, state, x)

    def _outputs(self, training: bool, weights: list, state: list, x: Any) -> tuple:
        with self.scope(weights, state):
            outputs = self.forward(x, training)
            return outputs, self._masks.read(outputs), yardstick.penalties(self.model)

    def scaled_loss(self, batch: tuple, outputs: Any) -> tuple[Any, Any]:
        """Inside `scope`, return what is differentiated, and the loss itself."""
        loss = keras_internals.compute_loss(self.model, self.loss, batch, outputs)
        loss = ops.cast(ops.sum(loss), "float32")
        return loss * self.loss_scale, loss

    def gradients(self, weights: list, state: list, batch: tuple) -> tuple:
        """Return the loss, its gradients and the new state."""

        def losses(weights: list) -> tuple:
            with self.scope(weights, state) as scope:
                scaled, loss = self.scaled_loss(batch, self.forward(batch[0]))
            return scaled, (loss, [scope.get_current_value(variable) for variable in self.fixed])

        (loss, state), grads = _backend.value_and_grad(losses, weights)
        if self.loss_scale != 1:
            grads = [grad / self.loss_scale for grad in grads]
        return loss, grads, state

    def norms(self, grads: list, only_kernels: bool = False) -> np.ndarray:
        with np.errstate(all="ignore"):
            values = [_backend.host_view(grad) for grad in grads]
            return self.table.norms(values, only_kernels) / self.table.update_scales
