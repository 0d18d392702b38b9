"""Layers for users' own models. The builders in `kv.models` are made of the same ones."""

from keras_vanish.layers.deep_stack import DeepStack
from keras_vanish.layers.dense import Dense
from keras_vanish.layers.dense_block import DenseBlock
from keras_vanish.layers.normalization import Normalization
from keras_vanish.layers.residual import ResidualConv2D, ResidualDense
from keras_vanish.layers.shaped_activation import ShapedActivation

__all__ = [
    "DeepStack",
    "Dense",
    "DenseBlock",
    "Normalization",
    "ResidualConv2D",
    "ResidualDense",
    "ShapedActivation",
]
