"""Layers for users' own models. The builders in `kv.models` are made of the same ones."""

from keras_vanish.layers.deep_stack import DeepStack
from keras_vanish.layers.dense_block import DenseBlock
from keras_vanish.layers.residual import ResidualConv2D, ResidualDense
from keras_vanish.layers.shaped_activation import ShapedActivation

__all__ = ["DeepStack", "DenseBlock", "ResidualConv2D", "ResidualDense", "ShapedActivation"]
