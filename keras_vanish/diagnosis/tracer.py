"""Watch each layer's input and output during one forward pass."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers, ops, tree

from keras_vanish import _activations, _backend
from keras_vanish._structure import Part
from keras_vanish.diagnosis.evidence import Signal
from keras_vanish.layers import DeepStack

_POSITIONS, _STACK_SAMPLES = 32, 16
_BOUNDS = {
    "hard_sigmoid": (0, 1),
    "hard_tanh": (-1, 1),
    "sigmoid": (0, 1),
    "softsign": (-1, 1),
    "tanh": (-1, 1),
}
# A unit of these that is never positive passes next to no gradient.
_CAN_DIE = ("gelu", "hard_silu", "mish", "relu", "relu6", "silu")
_PASSING = (layers.Dropout, layers.Flatten, layers.Identity, layers.Reshape)


@dataclass
class Visit:
    """The first call of a layer. `source` is the visit that made its input, if it came straight."""

    part: Part
    source: "Visit | None"
    # Per sample: how often the weights are applied, and how many values come out.
    positions: int
    values: int

    def maker(self) -> "Visit":
        """Skip back over layers that leave the values as they are."""
        layer = self.part.layer
        passes = isinstance(layer, _PASSING) or (
            isinstance(layer, layers.Activation) and activation_of(layer) == "linear"
        )
        return self.source.maker() if passes and self.source else self


def activation_of(layer: keras.Layer) -> str | None:
    """Name the last function that a layer applies, if it is known."""
    if isinstance(layer, layers.TimeDistributed):
        return activation_of(layer.layer)
    if isinstance(layer, layers.ReLU):
        return "leaky_relu" if layer.negative_slope else "relu"
    if isinstance(layer, layers.ELU | layers.LeakyReLU | layers.PReLU | layers.Softmax):
        return _activations.name_of(layer)
    if isinstance(layer, layers.BatchNormalization | layers.LayerNormalization):
        return "linear"
    is_stock = type(layer).__module__.startswith("keras.")
    if is_stock and getattr(layer, "activation", None):
        return _activations.name_of(layer.activation)
    return None


class Tracer:
    """`visits` is structure, known once traced. `tensors` holds thinned inputs and outputs."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = [part for part in parts if part.is_leaf]
        self.visits: dict[str, Visit] = {}
        self.tensors: dict[str, dict[str, Any]] = {}
        self._made: dict[int, tuple[Visit, Any]] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.visits, self.tensors, self._made = {}, {}, {}
        with ExitStack() as stack:
            for part in self.parts:
                hook = partial(self._visit, part, _backend.trace_context())
                stack.enter_context(_backend.intercepted(part.layer, "call", hook))
            yield

    def maker_of(self, tensor: Any) -> Visit | None:
        return self._made.get(id(tensor), (None,))[0]

    def _visit(self, part: Part, outside: Any, call: Callable, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if _backend.trace_context() != outside:
            return output
        first_in, first_out = (
            tree.flatten([args, list(kwargs.values()), None])[0],
            tree.flatten(output)[0],
        )
        shape = _sample_shape(first_out)
        is_recurrent = isinstance(part.layer, layers.RNN | layers.Bidirectional)
        positions = math.prod((_sample_shape(first_in) if is_recurrent else shape)[:-1])
        visit = Visit(part, self.maker_of(first_in), positions, math.prod(shape))
        # Holding the tensor keeps its id from being reused.
        self._made[id(first_out)] = (visit, first_out)
        if part.name not in self.visits:
            self.visits[part.name] = visit
            kept = {"output": _thinned(first_out, part.layer)}
            if part.weights:
                kept["input"] = _thinned(first_in, part.layer)
            if isinstance(part.layer, DeepStack):
                kept["inside"] = part.layer.layer_outputs(
                    ops.cast(kept["input"][:_STACK_SAMPLES, 0], part.layer.compute_dtype)
                )
            self.tensors[part.name] = {k: v for k, v in kept.items() if v is not None}
        return output


def _sample_shape(tensor: Any) -> list[int]:
    return [side or 1 for side in getattr(tensor, "shape", ())][1:]


def _thinned(tensor: Any, layer: keras.Layer) -> Any:
    """Return (samples, a few positions, channels), which bounds the memory of a large model."""
    if not ops.is_tensor(tensor) or not len(tensor.shape) or None in tuple(tensor.shape):
        return None
    if keras.backend.standardize_dtype(tensor.dtype) == "string":
        return None
    if getattr(layer, "data_format", None) == "channels_first":
        tensor = ops.moveaxis(tensor, 1, -1)
    channels = tensor.shape[-1] if len(tensor.shape) > 1 else 1
    positions = math.prod(tensor.shape[1:]) // max(channels, 1)
    tensor = ops.reshape(tensor, (tensor.shape[0], positions, channels))
    if positions > _POSITIONS:
        chosen = np.random.default_rng(0).choice(positions, _POSITIONS, replace=False)
        tensor = ops.take(tensor, chosen.astype("int32"), axis=1)
    return ops.cast(tensor, "float32")


def signal(
    name: str, row: int, values: np.ndarray, activation: str | None, is_output: bool
) -> Signal:
    """Summarise a (samples, positions, channels) output."""
    values = values.astype("float64")
    dead = saturated = math.nan
    with np.errstate(all="ignore"):
        rms, spread = np.sqrt(np.mean(values**2)), np.sqrt(values.var(axis=0).mean())
    if activation in _CAN_DIE:
        dead = float(np.mean(values.max(axis=(0, 1)) <= 0))
    if activation in _BOUNDS:
        low, high = _BOUNDS[activation]
        saturated = float(np.mean(np.abs(2 * (values - low) / (high - low) - 1) > 0.96))
    return Signal(name, row, float(rms), float(spread), dead, saturated, is_output)
