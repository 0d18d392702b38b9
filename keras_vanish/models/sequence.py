"""Recurrent networks that start with a long memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras import initializers, layers

from keras_vanish import _checks
from keras_vanish.initializers.over_time import GATES, Chrono
from keras_vanish.layers._recipe import Recipe
from keras_vanish.models._frame import Frame, check_stock_count

# An LSTM's own forget bias would replace the chrono one.
_CELLS = {"gru": layers.GRU, "lstm": partial(layers.LSTM, unit_forget_bias=False)}
# After LayerNormalization, an output layer of the usual size starts with large errors to undo.
_HEAD_GAIN = 0.1


def recurrent(
    input_shape: Sequence[int],
    outputs: int,
    depth: int = 1,
    width: int = 64,
    cell: str = "gru",
    *,
    normalization: str | None = "auto",
    output_activation: Any = None,
    seed: int | None = None,
    dropout: float = 0.0,
    input_noise: float = 0.0,
    name: str | None = None,
) -> keras.Model:
    """Build a network that reads a sequence, and can learn from its first steps as from its last.

    Its layers are stock ones, mostly with chrono biases, which cuDNN can run. Arguments that are
    not described here are those of `mlp`.

    >>> [layer.name for layer in recurrent((200, 3), 4).layers]
    ['standardise', 'gru_1', 'gru_1_norm', 'output']

    Args:
        input_shape: `(steps, features)`.
        depth: The number of recurrent layers.
        cell: "gru" or "lstm".
        normalization: "auto" standardises the inputs, and puts LayerNormalization after each
            recurrent layer, whose slow units give small outputs. "layer" is the latter alone, and
            None is neither.
        dropout: The rate after each recurrent layer.
    """
    frame = Frame(input_shape, outputs, output_activation, input_noise, name)
    normalization = _checks.choice("normalization", normalization, ("auto", "layer", None))
    recipe = Recipe("tanh", "auto", normalization, dropout, seed)
    if len(frame.input_shape) != 2:
        remedy = "For one value at each step, add an axis with x[..., None]."
        raise _checks.refusal("input_shape", "(steps, features)", input_shape, remedy)
    depth, width = _checks.integer("depth", depth, 1), _checks.integer("width", width, 64)
    cell = _checks.choice("cell", cell, tuple(_CELLS))
    (gates, _), (steps, features) = GATES[cell], frame.input_shape
    ends = (gates * features * width, width * frame.outputs)
    frame.check_size(
        depth, width, gates * width**2 * (2 * depth - 1), gates * width * steps * depth, ends
    )
    check_stock_count(depth, 3, "Lower `depth`.")
    body: list[keras.Layer] = []
    for index in range(1, depth + 1):
        label = f"{cell}_{index}"
        starts = {
            "kernel_initializer": Chrono("kernel", cell, steps, seed=next(recipe.seeds)),
            "bias_initializer": Chrono("bias", cell, steps, seed=next(recipe.seeds)),
            "recurrent_initializer": initializers.Orthogonal(seed=next(recipe.seeds)),
        }
        body.append(_CELLS[cell](width, return_sequences=index < depth, name=label, **starts))
        body += [recipe.norm(f"{label}_norm")] if recipe.norm_kind else []
        body += recipe.dropouts(f"{label}_dropout")
    return frame.assemble([], body, recipe, _HEAD_GAIN)
