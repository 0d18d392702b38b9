"""Gate biases under which an LSTM or a GRU starts with a long memory."""

import random
from typing import Any

import keras
import numpy as np

from keras_vanish import _checks, _seeds
from keras_vanish._backend import keras_internals

# Each cell's number of gates, and how many of them, from the first on, guard the memory.
GATES = {"gru": (3, 1), "lstm": (4, 2)}
# These units start with a memory of a step or two. Without them, a forecast is learned slowly.
_QUICK_SHARE = 0.25
# An input must outweigh a large bias to open a slow unit's gate, so those weights start larger.
_GATE_GAIN = 3.0


@keras.saving.register_keras_serializable("keras_vanish")
class Chrono(keras.Initializer):
    """The start that `kv.models.recurrent` gives the kernel and the bias of a GRU or an LSTM.

    Three quarters of the units get the biases of `chrono`, and larger weights into those gates.
    Unlike `chrono`, it is part of the layer's config, so a clone starts the same way. An LSTM
    needs `unit_forget_bias=False`.

    >>> kernel, bias = Chrono("kernel", "gru", 200), Chrono("bias", "gru", 200)
    >>> layer = keras.layers.GRU(64, kernel_initializer=kernel, bias_initializer=bias)

    Args:
        weight: "kernel" or "bias".
        cell: "gru" or "lstm".
        steps: The longest gap between a cause and its effect.
        seed: Makes the values repeatable.
    """

    def __init__(self, weight: str, cell: str, steps: int, *, seed: int | None = None) -> None:
        self.weight = _checks.choice("weight", weight, ("kernel", "bias"))
        self.cell = _checks.choice("cell", cell, tuple(GATES))
        self.steps = _checks.integer("steps", steps, 200)
        self._given_seed = seed = _checks.seed(seed)
        self.seed = random.getrandbits(30) if seed is None else seed

    def __call__(self, shape: tuple, dtype: str | None = None) -> Any:
        gates, guards = GATES[self.cell]
        units, generator = shape[-1] // gates, np.random.default_rng(_seeds.derive(self.seed))
        quick = int(_QUICK_SHARE * units)
        if self.weight == "bias":
            values = _bias(tuple(shape), self.cell, self.steps, generator)
            values.reshape(-1, units)[:, :quick] = 0
        else:
            glorot_limit = np.sqrt(6 / sum(shape))
            values = generator.uniform(-glorot_limit, glorot_limit, tuple(shape))
            values.reshape(-1, gates, units)[:, :guards, quick:] *= _GATE_GAIN
        return keras.ops.convert_to_tensor(values.astype(dtype or keras.config.floatx()))

    def get_config(self) -> dict[str, Any]:
        own = {"weight": self.weight, "cell": self.cell, "steps": self.steps}
        return {**own, "seed": self._given_seed}


def chrono(
    model_or_layer: keras.Layer, steps: int | None = None, seed: int | None = None
) -> keras.Layer:
    """Set the gate biases in place, so that units remember for anything from 1 to `steps` steps.

    The forget gate's bias is `log(U(1, steps - 1))`, and the input gate's is its negative (Tallec
    and Ollivier, arXiv 1804.11188). In a GRU the update gate does the work of both. The layers
    stay stock layers, and frozen ones are left alone.

    >>> model = keras.Sequential([keras.Input((200, 3)), keras.layers.GRU(64)])
    >>> update_gate = chrono(model, seed=0).get_weights()[2][0, :64]
    >>> bool(0 < update_gate.min() < update_gate.max() < np.log(200))
    True

    Args:
        model_or_layer: A built model, or a layer with LSTM, GRU or ConvLSTM cells in it.
        steps: The longest gap between a cause and its effect. The default is the length of each
            layer's input.
        seed: Makes the biases repeatable.

    Returns:
        `model_or_layer`.
    """
    steps = None if steps is None else _checks.integer("steps", steps, 200, low=2)
    seed = _checks.seed(seed)
    is_layer = isinstance(model_or_layer, keras.Layer)
    found = biases(model_or_layer, steps, seed) if is_layer else []
    if not found:
        rule = "built, and hold a trainable LSTM or GRU with biases"
        remedy = "Call it on data first, or give it a `keras.Input`."
        raise _checks.refusal("model_or_layer", rule, model_or_layer, remedy)
    for variable, values in found:
        variable.assign(values)
    return model_or_layer


def biases(layer: keras.Layer, steps: int | None, seed: int | None) -> list[tuple]:
    """Return the bias of each gated cell in a layer, with its new values."""
    generator = np.random.default_rng(
        random.getrandbits(30) if seed is None else _seeds.derive(seed)
    )
    inside, found = keras_internals.all_layers(layer), []
    lengths = {
        id(cell): (*keras_internals.built_shape(owner), None, None)[1]
        for owner in inside
        if isinstance(owner, keras.layers.RNN)
        for cell in keras_internals.all_layers(owner)
    }
    for cell in inside:
        # The cell of a ConvLSTM has no public class.
        is_lstm, bias = "unit_forget_bias" in vars(cell), getattr(cell, "bias", None)
        if (
            (is_lstm or isinstance(cell, keras.layers.GRUCell))
            and bias is not None
            and bias.trainable
        ):
            length = steps or lengths.get(id(cell))
            if length is None:
                rule = "given for sequences of unknown length"
                raise _checks.refusal("steps", rule, steps, "Try steps=200.")
            values = _bias(tuple(bias.shape), "lstm" if is_lstm else "gru", length, generator)
            found.append((bias, values.astype(bias.dtype)))
    return found


def _bias(shape: tuple, cell: str, steps: int, generator: np.random.Generator) -> np.ndarray:
    values = np.zeros(shape)
    # A GRU has a second row, for its recurrent part.
    gates = values.reshape(-1, shape[-1])[0].reshape(GATES[cell][0], -1)
    keep = np.log(generator.uniform(1, max(steps - 1, 1), gates.shape[1]))
    gates[: GATES[cell][1]] = [-keep, keep] if cell == "lstm" else keep
    return values
