"""Fully connected networks, plain and residual."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Any

import keras
import numpy as np
from keras import initializers, layers

from keras_vanish import _activations, _checks
from keras_vanish.initializers.by_depth import MAX_DEPTH
from keras_vanish.initializers.mirrored import HEAD_GAIN, Mirrored
from keras_vanish.layers import DeepStack, ResidualDense, ShapedActivation
from keras_vanish.layers._recipe import Recipe
from keras_vanish.layers._stack_design import Design
from keras_vanish.layers.dense_block import dense_layers
from keras_vanish.models._frame import Frame, check_stock_count

# The deepest networks that "auto" builds from stock layers. docs/benchmarks.md has the reason.
STOCK_DEPTH = 6
_USE_AUTO = "Leave `initializer` and `normalization` at 'auto', which builds any depth."


def mlp(
    input_shape: int | Sequence[int],
    outputs: int,
    depth: int | None = None,
    width: int | Sequence[int] = 64,
    activation: Any = "relu",
    initializer: Any = "auto",
    normalization: str | None = "auto",
    output_activation: Any = None,
    seed: int | None = None,
    dropout: float = 0.0,
    input_noise: float = 0.0,
    recompute: bool = False,
    name: str | None = None,
) -> keras.Model:
    """Build a network without skip connections that trains at any depth.

    Up to 6 hidden layers, or if `initializer` or `normalization` is chosen, they are stock
    layers. Otherwise the model is built around a `DeepStack`.

    >>> [layer.name for layer in mlp(64, 10, depth=1).layers]
    ['standardise', 'dense_1', 'dense_1_act', 'output']

    Args:
        input_shape: The shape of one sample. More than one axis is flattened.
        outputs: The number of output units.
        depth: The number of hidden Dense layers: 3, or the length of `width`, by default.
        width: The units in each hidden layer, as one number or a list.
        activation: A name (also "prelu"), function or activation layer.
        initializer: For the kernels. "auto" suits the activation and the depth.
        normalization: "auto" standardises the inputs, and adds a norm only where one is needed.
            "layer" is LayerNormalization before each activation, "before" and "after" are
            BatchNormalization on that side, and None is no norm at all.
        output_activation: None gives logits, so compile with `from_logits=True`. A loss that
            expects probabilities is then refused before the first step.
        seed: Makes the weights, dropout and input noise repeatable.
        dropout: The rate after each hidden layer, or once after a `DeepStack`.
        input_noise: The deviation of Gaussian noise on the inputs once they are standardised,
            in training only.
        recompute: Lets a `DeepStack` trade time for activation memory.
        name: The model's name.
    """
    frame = Frame(input_shape, outputs, output_activation, input_noise, name)
    recipe = Recipe(activation, initializer, normalization, dropout, seed)
    widths = _widths(frame, depth, width)
    if _needs_stack(recipe, widths, recompute):
        return _stacked(frame, recipe, widths, residual=False, recompute=recompute)
    recipe.drop_needless_norm()
    check_stock_count(len(widths), 2 + bool(recipe.norm_kind) + bool(dropout), _USE_AUTO)
    body, head_gain = _shallow_start(recipe, widths)
    for index, units in enumerate(widths[1:], 2):
        body += dense_layers(recipe, units, f"dense_{index}")
    return frame.assemble(_flatten(frame), body, recipe, head_gain)


def residual_mlp(
    input_shape: int | Sequence[int],
    outputs: int,
    depth: int | None = None,
    width: int | Sequence[int] = 64,
    activation: Any = "relu",
    initializer: Any = "auto",
    normalization: str | None = "auto",
    output_activation: Any = None,
    seed: int | None = None,
    dropout: float = 0.0,
    input_noise: float = 0.0,
    preactivation: bool = True,
    rezero: bool = False,
    recompute: bool = False,
    name: str | None = None,
) -> keras.Model:
    """Build a network with skip connections. The arguments are those of `mlp`.

    One Dense layer is followed by `ResidualDense` blocks of two layers, which take
    `preactivation` and `rezero`. `depth` counts hidden Dense layers, without shortcuts. Past 6,
    with default options, the blocks give way to a residual `DeepStack`.
    """
    frame = Frame(input_shape, outputs, output_activation, input_noise, name)
    recipe = Recipe(activation, initializer, normalization, dropout, seed)
    widths = _widths(frame, depth, width)
    order = {
        "preactivation": _checks.flag("preactivation", preactivation),
        "rezero": _checks.flag("rezero", rezero),
    }
    if _needs_stack(recipe, widths, recompute) and preactivation and not rezero:
        return _stacked(frame, recipe, widths, residual=True, recompute=recompute)
    if len(widths) <= STOCK_DEPTH:
        recipe.drop_needless_norm()
    check_stock_count(len(widths), 0.5, _USE_AUTO)
    (stem, *activate), head_gain = _shallow_start(recipe, widths)
    blocks: list[keras.Layer] = []
    for units, run in groupby(widths[1:]):
        for size in block_depths(len(list(run))):
            options = {**recipe.for_block(), **order, "name": f"block_{len(blocks) + 1}"}
            blocks.append(ResidualDense(units, depth=size, **options))
    body = [stem, *blocks, *activate] if preactivation else [stem, *activate, *blocks]
    return frame.assemble(_flatten(frame), body, recipe, head_gain)


def _shallow_start(recipe: Recipe, widths: list[int]) -> tuple[list[keras.Layer], float]:
    """Return the first hidden layer with its activation, and the gain of the output layer.

    A default network starts as a stack does at its ends: with mirrored units, random first biases
    and a small output layer. With one hidden layer, that helps some tasks and harms others.
    """
    is_default = recipe.initializer == recipe.normalization == "auto"
    if not (is_default and 1 < len(widths) <= STOCK_DEPTH and recipe.norm_kind is None):
        return dense_layers(recipe, widths[0], "dense_1"), 1.0
    options = _entry(True, None, next(recipe.seeds), next(recipe.seeds))
    return [
        layers.Dense(widths[0], name="dense_1", **options),
        *recipe.activate("dense_1"),
    ], HEAD_GAIN


def block_depths(depth: int) -> list[int]:
    """Split layers into blocks of two, and a last one of one if `depth` is odd."""
    return [2] * (depth // 2) + [1] * (depth % 2)


def _flatten(frame: Frame) -> list[keras.Layer]:
    return [layers.Flatten(name="flatten")] if len(frame.input_shape) > 1 else []


def _widths(frame: Frame, depth: int | None, width: Any) -> list[int]:
    ends = (math.prod(frame.input_shape), frame.outputs)
    if isinstance(width, list | tuple | np.ndarray):
        widths = [_checks.integer("width", units, 64) for units in width]
        if not widths or (depth is not None and _checks.integer("depth", depth, 3) != len(widths)):
            rule = f"one number, or a list with one for each hidden layer (depth={depth})"
            raise _checks.refusal("width", rule, width, "Give a list without `depth`.")
        body, outer = sum(a * b for a, b in pairwise(widths)), (widths[0], widths[-1])
        frame.check_size(len(widths), max(widths), body, sum(widths), _products(ends, outer))
    else:
        depth = 3 if depth is None else _checks.integer("depth", depth, 3)
        width = _checks.integer("width", width, 64)
        body = (depth - 1) * width * (width + 1)
        frame.check_size(depth, width, body, depth * width, _products(ends, (width, width)))
        widths = [width] * _checks.integer("depth", depth, 1000, high=MAX_DEPTH)
    return widths


def _products(first: tuple, second: tuple) -> tuple:
    return tuple(a * b for a, b in zip(first, second))


def _needs_stack(recipe: Recipe, widths: list[int], recompute: bool) -> bool:
    _checks.flag("recompute", recompute)
    return len(widths) > STOCK_DEPTH and recipe.initializer == recipe.normalization == "auto"


def _stacked(
    frame: Frame, recipe: Recipe, widths: list[int], residual: bool, recompute: bool
) -> keras.Model:
    """A Dense layer and a stack for each run of one width, and the activation after each run."""
    total, activation = len(widths), recipe.activation
    runs = [(units, len(list(run))) for units, run in groupby(widths)]
    check_stock_count(total, 3 * len(runs) / total, "Change the width less often.")
    design = Design.choose(activation, residual, total)
    is_paired, body = design.family != "other", []
    for index, (units, count) in enumerate(runs, 1):
        widening = units / runs[index - 2][0] if index > 1 else None
        options = _entry(is_paired, widening, next(recipe.seeds), next(recipe.seeds))
        body.append(layers.Dense(units, name=f"dense_{index}", **options))
        if count > 1:
            kind = "residual_stack" if residual else "deep_stack"
            name, seed = kind if len(runs) == 1 else f"{kind}_{index}", next(recipe.seeds)
            body.append(
                DeepStack(count - 1, activation, residual, recompute, total, seed, name=name)
            )
        if is_paired or residual:
            body.append(_activations.make_layer(activation, name=f"act_{index}"))
        else:
            body.append(ShapedActivation(activation, total, name=f"act_{index}"))
    body += recipe.dropouts("dropout")
    return frame.assemble(_flatten(frame), body, recipe, HEAD_GAIN if is_paired else 1.0)


def _entry(
    is_paired: bool, widening: float | None, seed: int | None, bias_seed: int | None
) -> dict:
    """Return the initializers of the layer that begins a run. The first has no `widening`."""
    if widening is not None:
        plain = initializers.Orthogonal(max(widening, 1) ** 0.5, seed)
        return {"kernel_initializer": Mirrored("turn", seed) if is_paired else plain}
    if not is_paired:
        return {"kernel_initializer": initializers.LecunNormal(seed)}
    return {
        "kernel_initializer": Mirrored("first", seed),
        "bias_initializer": Mirrored("first", bias_seed),
    }
