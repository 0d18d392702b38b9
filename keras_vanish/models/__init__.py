"""Builders of plain, uncompiled Keras models."""

from keras_vanish.models.dense import mlp, residual_mlp
from keras_vanish.models.resnet import resnet

__all__ = ["mlp", "residual_mlp", "resnet"]
