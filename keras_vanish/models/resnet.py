"""The three-stage convolutional ResNet of He et al. (arXiv 1512.03385, section 4.2)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
from keras import layers

from keras_vanish import _checks
from keras_vanish.layers import ResidualConv2D
from keras_vanish.layers._recipe import Recipe
from keras_vanish.models._frame import Frame, check_stock_count
from keras_vanish.models.dense import block_depths


def resnet(
    input_shape: Sequence[int],
    outputs: int,
    depth: int = 20,
    width: int | Sequence[int] = 16,
    activation: Any = "relu",
    initializer: Any = "auto",
    normalization: str | None = "auto",
    output_activation: Any = None,
    seed: int | None = None,
    dropout: float = 0.0,
    input_noise: float = 0.0,
    preactivation: bool = True,
    rezero: bool = False,
    name: str | None = None,
) -> keras.Model:
    """Build a convolutional residual network. Other arguments are those of `residual_mlp`.

    Args:
        input_shape: `(height, width, channels)`, or `(height, width)` for grey images.
        depth: Counted as in "ResNet-20": the convolutions, without shortcuts, and the output
            layer. The paper's depths are 6n + 2; any from 3 works.
        width: The filters of the first of three stages, doubled in each later one; or a list with
            the filters of each stage. Every stage after the first halves the image.
    """
    frame = Frame(input_shape, outputs, output_activation, input_noise, name)
    recipe = Recipe(activation, initializer, normalization, dropout, seed, for_images=True)
    if len(frame.input_shape) not in (2, 3):
        rule = "(height, width, channels) or (height, width)"
        raise _checks.refusal("input_shape", rule, input_shape, "For flat data use `residual_mlp`.")
    depth = _checks.integer("depth", depth, 20, low=3)
    if isinstance(width, list | tuple) and width:
        stages = [_checks.integer("width", filters, 16) for filters in width]
    else:
        stages = [_checks.integer("width", width, 16) * factor for factor in (1, 2, 4)]
    pixels, per_stage = math.prod(frame.input_shape[:2]), depth // len(stages) + 1
    weights = sum(9 * filters**2 * per_stage for filters in stages)
    units = sum(pixels * filters * per_stage // 4**i for i, filters in enumerate(stages))
    channels = math.prod(frame.input_shape[2:])
    ends = (9 * channels * stages[0], stages[-1] * frame.outputs)
    frame.check_size(depth, width, weights, units, ends)
    check_stock_count(depth, 0.5, "Lower `depth`.")

    conv = partial(layers.Conv2D, stages[0], 3, padding="same", data_format="channels_last")
    stem, activate = recipe.linear(conv, "conv_1"), recipe.activate("conv_1", [1, 2])
    sizes, blocks, previous = block_depths(depth - 2), [], 0
    for index, size in enumerate(sizes):
        stage = index * len(stages) // len(sizes)
        options = {**recipe.for_block(), "preactivation": preactivation, "rezero": rezero}
        strides, previous = (1 if stage == previous else 2), stage
        label = f"block_{index + 1}"
        blocks.append(ResidualConv2D(stages[stage], 3, strides, depth=size, name=label, **options))
    body = [stem, *blocks, *activate] if preactivation else [stem, *activate, *blocks]
    is_grey = len(frame.input_shape) == 2
    shaping = [layers.Reshape((*frame.input_shape, 1), name="add_channel")] if is_grey else []
    pool = layers.GlobalAveragePooling2D(data_format="channels_last", name="pool")
    return frame.assemble(shaping, [*body, pool], recipe)
