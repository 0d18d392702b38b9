"""Optimizers for `compile`."""

from keras_vanish.optimizers.gradient_noise import GradientNoise

__all__ = ["GradientNoise"]
