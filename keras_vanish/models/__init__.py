"""Builders of plain, uncompiled Keras models."""

from keras_vanish.models.dense import mlp, residual_mlp
from keras_vanish.models.resnet import resnet
from keras_vanish.models.sequence import recurrent
from keras_vanish.models.stock import to_stock

__all__ = ["mlp", "recurrent", "residual_mlp", "resnet", "to_stock"]
